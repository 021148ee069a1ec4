"""`calibrate`: from a pipeline or a function to a fitted scheduler."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ddim_ext import checks
from ddim_ext.calibration.binding import binding_to
from ddim_ext.calibration.budget import Calibration
from ddim_ext.calibration.hosts import FunctionHost, Host, PromptsAt, host_of_pipeline
from ddim_ext.calibration.probe import Probe
from ddim_ext.calibration.scheduler import CalibratedScheduler, check_shape
from ddim_ext.models.checkpoints import is_hub_id
from ddim_ext.options import DEFAULT_CALIBRATION_CALLS, MAX_CALIBRATED_STEPS, MOST_STEPS_FITTED_IN_INT8
from ddim_ext.schedulers.config import config_of, is_a_students
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler


def calibrate(
    pipe: Any,
    num_inference_steps: int | Sequence[int] = 5,
    *,
    max_network_calls: int = DEFAULT_CALIBRATION_CALLS,
    seed: int = 0,
    scheduler: Any = None,
    sample_shape: Sequence[int] | None = None,
    conditions: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> CalibratedScheduler:
    """Fit a sampler to a model, with forward calls only. The model is left as it was.

    Args:
        pipe: a pipeline, ours or a stock one, on any device; or a function `network(sample, timestep, **conditions)`
            that returns the model's output. It is given one timestep for each sample.
        num_inference_steps: one step count, or several to fit from the same paths.
        max_network_calls: the budget, in single-sample calls. More buys more paths and a longer grid search.
        seed: chooses the noises.
        scheduler: for a function, the scheduler that it was trained with.
        sample_shape: for a function, the shape of one sample, with no batch.
        conditions: for a function, examples of its keywords. Each noise gets one row of every tensor.
        **keywords: for a pipeline, its prompts, labels, guidance, size and the like. For a function,
            `batch_size`, and `device` if neither it nor its conditions show that.

    Returns:
        A scheduler whose `report` gives its error beside the default ODE solver's and the best stock scheduler's.
        Where that solver did better on the check noises, the scheduler holds the solver's own coefficients.
    """
    counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
    if hasattr(pipe, "components"):
        if not (scheduler is sample_shape is conditions is None):
            raise ValueError("scheduler, sample_shape and conditions are for a function; a pipeline has its own")
        return calibrate_pipeline(pipe, counts, max_network_calls, seed, keywords)

    if not callable(pipe) or scheduler is None or not isinstance(sample_shape, Sequence):
        raise ValueError("calibrate takes a pipeline, or a function with its scheduler= and its sample_shape=")
    if unknown := keywords.keys() - {"batch_size", "device"}:
        raise ValueError(f"a function's keywords go in conditions=; got {', '.join(sorted(unknown))}")
    ode = _default_solver(scheduler, counts, max_network_calls)
    host = FunctionHost(pipe, sample_shape, conditions or {}, **keywords)
    with host.evaluating():
        return _fit(host, ode, counts, max_network_calls, seed, config_of(scheduler))


def calibrate_pipeline(
    pipe: Any,
    counts: list[int],
    budget: int,
    seed: int,
    keywords: Mapping[str, Any],
    answers: Path | None = None,
    prompts_at: PromptsAt | None = None,
) -> CalibratedScheduler:
    """`calibrate`, which goes on from the network's `answers` in that folder, and adds to them."""
    ode = _default_solver(pipe.scheduler, counts, budget)
    quiet = getattr(pipe, "_progress_bar_config", {}).get("disable", False)
    with torch.no_grad():
        host = host_of_pipeline(pipe, ode, keywords, prompts_at, max(counts) <= MOST_STEPS_FITTED_IN_INT8)
    return _fit(host, ode, counts, budget, seed, pipe.scheduler.config, _hub_id_of(pipe, host.model), quiet, answers)


def _hub_id_of(pipe: Any, network: Any) -> str | None:
    """A relative path can look like a Hub id, so only a network that was read from the Hub's cache has one."""
    name = str(pipe.config.get("_name_or_path") or "")
    read_from = Path(getattr(getattr(network, "config", None), "_name_or_path", None) or "")
    return name if is_hub_id(name) and f"models--{name.replace('/', '--')}" in read_from.parts else None


def _default_solver(scheduler: Any, counts: list[int], budget: int) -> ProbabilityFlowScheduler:
    """The solver whose paths are followed, once the request has been checked against it."""
    config = config_of(scheduler)
    if is_a_students(config):
        raise ValueError("a distilled student follows no ODE; calibrate its teacher, or sample it as it is")
    ode = ProbabilityFlowScheduler.default_for(config)
    for steps in counts or [0]:
        checks.whole_number("num_inference_steps", steps, 1, min(MAX_CALIBRATED_STEPS, ode.most_tuned_steps - 1))
    checks.whole_number("max_network_calls", budget, 1)
    return ode


@torch.no_grad()
def _fit(
    host: Host,
    ode: ProbabilityFlowScheduler,
    counts: list[int],
    budget: int,
    seed: int,
    config: Mapping[str, Any],
    base_model: str | None = None,
    quiet: bool = False,
    answers: Path | None = None,
) -> CalibratedScheduler:
    check_shape(host.shape)
    binding = binding_to(host.model, ode.family)
    with tqdm(desc="calibrating", total=budget, unit="call", disable=quiet, mininterval=1) as bar:
        run = Calibration(Probe(host, bar.update, answers), ode, sorted(set(counts)), budget, seed)
        calibrations = run.fit_all()
        bar.total = bar.n
    fitted = CalibratedScheduler(
        calibrations=calibrations,
        sample_shape=host.shape,
        base_model=base_model,
        guidance_scale=host.guidance_scale,
        clip_sample=run.clips,
        **binding | ode.model_options,
    )
    fitted.record_origin(config)
    for row in () if quiet else fitted.report:
        stock = row["stock_error_2x"] and f", and the best stock one's {row['stock_error_2x']:.4f} at twice the calls"
        errors = f"error {row['error']:.4f}; the default ODE solver's is {row['ode_error']:.4f}{stock or ''}"
        print(f"{row['calls']} calls: {errors}", file=sys.stderr)
    return fitted
