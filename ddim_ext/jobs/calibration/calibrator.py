"""`calibrate`: spends a budget of network calls on paths, a grid search, the fit and its check."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ddim_ext import checks
from ddim_ext.checkpoints import HALF_DTYPES, fingerprint, is_hub_id
from ddim_ext.core import spectral
from ddim_ext.core.metrics import pixel_error
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.jobs.calibration.fitting import Fitter, Paths
from ddim_ext.jobs.calibration.probe import Probe
from ddim_ext.options import DEFAULT_CALIBRATION_CALLS, MAX_CALIBRATED_STEPS
from ddim_ext.sampling import run_scheduler
from ddim_ext.schedulers.calibrated import CalibratedScheduler, pack_updates
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

_CHECK_NOISES = 16
_SEARCH_NOISES = 32
_PATH_SHARE = 0.7  # of the budget; the grid search gets the rest
_PATH_BYTES = 2**31


@torch.no_grad()
def calibrate(
    pipe: Any,
    num_inference_steps: int | Sequence[int] = 5,
    *,
    max_network_calls: int = DEFAULT_CALIBRATION_CALLS,
    seed: int = 0,
    **pipeline_keywords: Any,
) -> CalibratedScheduler:
    """Fit a sampler to the pipeline's checkpoint, with forward calls only. The pipeline is left as it was.

    Args:
        pipe: ours or a stock one, on any device.
        num_inference_steps: one step count, or several to fit from the same paths.
        max_network_calls: the budget, in single-image calls. More buys more paths and a finer grid search.
        seed: chooses the noises.
        **pipeline_keywords: prompts, labels, guidance, size and the like, which go to the pipeline.

    Returns:
        A scheduler whose `report` gives its error beside the default ODE solver's. Where that
        solver did better on the check noises, the scheduler holds the solver's own coefficients.
    """
    ode = ProbabilityFlowScheduler.default_for(pipe.scheduler.config)
    counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
    for steps in counts or [0]:
        checks.whole_number("num_inference_steps", steps, 1, min(MAX_CALIBRATED_STEPS, len(ode) - 1))
    checks.whole_number("max_network_calls", max_network_calls, 1)
    if pipe.scheduler.config.get("distilled_steps"):
        raise ValueError("a distilled student follows no ODE; calibrate its teacher, or sample it as it is")
    counts = sorted(set(counts))

    quiet = getattr(pipe, "_progress_bar_config", {}).get("disable", False)
    with tqdm(desc="calibrating", total=max_network_calls, unit="call", disable=quiet, mininterval=1) as bar:
        probe = Probe(pipe, ode, pipeline_keywords, bar.update)
        path_calls = min(len(ode), max(24, math.ceil(3.6 * counts[-1])))
        total, checked, searched = _noise_counts(probe, counts, path_calls, max_network_calls - probe.spent)
        noise = draw_noise(generators_for(seed, range(total), "calibration"), probe.shape)
        paths = Paths.solve(probe, ode, noise, path_calls)
        fitter, fitted = Fitter(probe, ode, paths, total - checked), total - checked

        calibrations = {}
        for index, steps in enumerate(counts):
            left = (
                max_network_calls
                - probe.spent
                - sum(counts[index:]) * (probe.call_cost(total) + probe.call_cost(checked))
            )
            grid = fitter.search_grid(steps, searched, left // (sum(counts[index:]) * probe.call_cost(searched)))
            updates, images = fitter.fit(grid)
            error = pixel_error(images[fitted:], paths.images[fitted:])
            ode.set_timesteps(steps)
            ode_error = pixel_error(run_scheduler(probe, ode, noise[fitted:]), paths.images[fitted:])
            if not error < ode_error:
                grid, updates, error = ode.grid, _updates_of(ode, probe.shape[0]), ode_error
            packed = pack_updates(fitter.colours, updates)
            calibrations[str(steps)] = {
                "timesteps": grid.tolist(),
                "error": error,
                "ode_error": ode_error,
                "updates": packed,
            }
            if not quiet:
                bar.write(f"{steps} calls: error {error:.4f}; the default ODE solver's is {ode_error:.4f}", sys.stderr)
        bar.total = bar.n

    source = str(pipe.config.get("_name_or_path") or "")
    return CalibratedScheduler(
        calibrations=calibrations,
        sample_shape=probe.shape,
        fingerprints=[fingerprint(probe.model, dtype) for dtype in HALF_DTYPES],
        base_model=source if is_hub_id(source) else None,
        **ode.model_options,
    )


def _noise_counts(probe: Probe, counts: list[int], path_calls: int, budget: int) -> tuple[int, int, int]:
    """How many noises there are in all, for the check, and for the grid search. Each is whole batches."""
    batch = probe.batch_size
    checked = batch * math.ceil(_CHECK_NOISES / batch)

    def cost(total: int) -> int:
        return (path_calls + sum(counts)) * probe.call_cost(total) + sum(counts) * probe.call_cost(checked)

    total = 2 * checked
    if cost(total) > budget:
        raise ValueError(
            f"these step counts, in batches of {batch}, need max_network_calls of at least {cost(total) + batch}"
        )
    most = _PATH_BYTES // (8 * path_calls * math.prod(probe.shape))
    while cost(total + batch) <= _PATH_SHARE * budget and total + batch <= most:
        total += batch
    return total, checked, min(total - checked, batch * math.ceil(max(_SEARCH_NOISES, total / 4) / batch))


def _updates_of(ode: ProbabilityFlowScheduler, channels: int) -> list[spectral.Update]:
    """The solver's own rows, the same in every band."""
    return [spectral.Update(row.float()[:, None, None].expand(-1, channels, spectral.BANDS)) for row in ode.rows()]
