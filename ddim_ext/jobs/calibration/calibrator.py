"""`calibrate`: spends a budget of network calls on paths, a grid search, the fit and its check."""

import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ddim_ext import checks
from ddim_ext.checkpoints import HALF_DTYPES, fingerprint, is_hub_id
from ddim_ext.core.fitted.basis import BANDS
from ddim_ext.core.fitted.update import Update
from ddim_ext.core.metrics import pixel_error
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.jobs.calibration.fitting import Fitter
from ddim_ext.jobs.calibration.paths import Paths
from ddim_ext.jobs.calibration.probe import Probe
from ddim_ext.jobs.calibration.search import search_grid
from ddim_ext.options import DEFAULT_CALIBRATION_CALLS, MAX_CALIBRATED_STEPS
from ddim_ext.sampling import run_scheduler
from ddim_ext.schedulers.calibrated import CalibratedScheduler, pack_updates
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.specs import saved_scheduler

_CHECK_NOISES = 16
_SEARCH_NOISES = 64
_SEARCH_SHARE = 0.1  # of the budget, at most: more paths usually buy more
_FEWEST_TRIALS = 6
_HALF_PRECISION_NOISE = 0.002  # the spread of a bfloat16 network's output about its float32 value
_PATH_BYTES = 2**31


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
        max_network_calls: the budget, in single-image calls. More buys more paths and a longer grid search.
        seed: chooses the noises.
        **pipeline_keywords: prompts, labels, guidance, size and the like, which go to the pipeline.

    Returns:
        A scheduler whose `report` gives its error beside the default ODE solver's. Where that
        solver did better on the check noises, the scheduler holds the solver's own coefficients.
    """
    counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
    return fit_calibration(pipe, counts, max_network_calls, seed, pipeline_keywords)


@torch.no_grad()
def fit_calibration(
    pipe: Any, counts: list[int], budget: int, seed: int, keywords: Mapping[str, Any], answers: Path | None = None
) -> CalibratedScheduler:
    """`calibrate`, which goes on from the network's `answers` in that folder, and adds to them."""
    ode = ProbabilityFlowScheduler.default_for(pipe.scheduler.config)
    for steps in counts or [0]:
        checks.whole_number("num_inference_steps", steps, 1, min(MAX_CALIBRATED_STEPS, len(ode) - 1))
    checks.whole_number("max_network_calls", budget, 1)
    if saved_scheduler(pipe.scheduler.config).distilled_steps:
        raise ValueError("a distilled student follows no ODE; calibrate its teacher, or sample it as it is")

    quiet = getattr(pipe, "_progress_bar_config", {}).get("disable", False)
    with tqdm(desc="calibrating", total=budget, unit="call", disable=quiet, mininterval=1) as bar:
        run = _Calibration(Probe(pipe, ode, keywords, bar.update, answers), ode, sorted(set(counts)), budget, seed)
        calibrations = run.fit_all()
        bar.total = bar.n
    for calls, entry in () if quiet else calibrations.items():
        errors = f"error {entry['error']:.4f}; the default ODE solver's is {entry['ode_error']:.4f}"
        print(f"{calls} calls: {errors}", file=sys.stderr)

    source = str(pipe.config.get("_name_or_path") or "")
    return CalibratedScheduler(
        calibrations=calibrations,
        sample_shape=run.probe.shape,
        fingerprints=[fingerprint(run.probe.model, dtype) for dtype in HALF_DTYPES],
        base_model=source if is_hub_id(source) else None,
        **ode.model_options,
    )


class _Calibration:
    """The first paths choose the grids, and what the budget then has left buys more. Counts are whole batches."""

    def __init__(self, probe: Probe, ode: ProbabilityFlowScheduler, counts: list[int], budget: int, seed: int) -> None:
        self.probe, self._ode, self._counts, self._budget, self._seed = probe, ode, counts, budget, seed
        self._path_calls = min(len(ode), max(24, math.ceil(3.6 * counts[-1])))
        self._checked = probe.batch_size * math.ceil(_CHECK_NOISES / probe.batch_size)
        if (least := self._cost(2 * self._checked, 0)) > budget:
            raise ValueError(
                f"these step counts, in batches of {probe.batch_size}, need max_network_calls of at least {least}"
            )

    def _cost(self, total: int, solved: int) -> int:
        """The calls that will have been made in the end, with `total` paths, of which `solved` are at hand."""
        cost = self.probe.call_cost
        paths = cost(total - solved) + (0 if solved else cost(0))
        return self.probe.spent + self._path_calls * paths + sum(self._counts) * (cost(total) + cost(self._checked))

    def _affordable(self, solved: int) -> int:
        batch, total = self.probe.batch_size, max(solved, self._checked) + self._checked
        most = _PATH_BYTES // (8 * self._path_calls * math.prod(self.probe.shape))
        while self._cost(total + batch, solved) <= self._budget and total + batch <= most:
            total += batch
        return total

    def _solve(self, indices: range) -> Paths:
        noise = draw_noise(generators_for(self._seed, indices, "calibration"), self.probe.shape)
        return Paths.solve(self.probe, self._ode, noise, self._path_calls)

    def _fitter(self, paths: Paths, fitted: int) -> Fitter:
        is_exact = self.probe.dtype != torch.bfloat16 and not self._ode.is_variance_exploding
        return Fitter(self.probe, self._ode, paths, fitted, _HALF_PRECISION_NOISE * is_exact)

    def fit_all(self) -> dict[str, dict[str, Any]]:
        batch, calls = self.probe.batch_size, sum(self._counts)
        share = int(_SEARCH_SHARE * self._budget)
        wanted = min(_SEARCH_NOISES, share // (_FEWEST_TRIALS * calls), (self._affordable(0) - self._checked) // 2)
        searched = max(self._checked, wanted - wanted % batch)
        paths = self._solve(range(searched))
        spare = min(share, self._budget - self._cost(searched + self._checked, searched))
        errors_of = partial(self._fitter(paths, searched).trial_errors, count=searched)
        trials = spare // (calls * self.probe.call_cost(searched))
        trials = trials if trials >= _FEWEST_TRIALS else 0
        grids = [search_grid(steps, self._ode.sigma_bars, errors_of, trials) for steps in self._counts]

        paths = paths.joined(self._solve(range(searched, self._affordable(searched))))
        return {str(len(grid)): self._fit(paths, grid) for grid in grids}

    def _fit(self, paths: Paths, grid: Tensor) -> dict[str, Any]:
        ode, fitted = self._ode, len(paths.noise) - self._checked
        fitter = self._fitter(paths, fitted)
        updates, images = fitter.fit(grid)
        error = pixel_error(images[fitted:], paths.images[fitted:])
        ode.set_timesteps(len(grid))
        ode_error = pixel_error(run_scheduler(self.probe, ode, paths.noise[fitted:]), paths.images[fitted:])
        if not error < ode_error:
            # The solver's own rows, the same in every band.
            updates = [Update(row.float()[:, None, None].expand(-1, self.probe.shape[0], BANDS)) for row in ode.rows()]
            grid, error = ode.grid, ode_error
        packed = pack_updates(fitter.colours, updates)
        return {"timesteps": grid.tolist(), "error": error, "ode_error": ode_error, "updates": packed}
