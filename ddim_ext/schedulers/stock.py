"""Stock schedulers: building them for a model, running them, and standing in for ours."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
from diffusers.configuration_utils import FrozenDict
from torch import Tensor

from ddim_ext.core.denoiser import Conditions, NetworkCall
from ddim_ext.core.families import Family
from ddim_ext.core.families.ddpm import DDPM, LEARNED_VARIANCES
from ddim_ext.core.tensors import to_device_async
from ddim_ext.models.sampling import Generators, StateCallback
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.config import RECORD, checkpoint_clips, stock_class
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler

_COMMON_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")
_in_use: dict[int, object] = {}


def accepted_by(stock: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in inspect.signature(stock).parameters}


def stock_model_options(ours: BaseScheduler, family: Family | None = None) -> dict[str, Any]:
    """What tells any stock scheduler of the family about this model, and nothing of a sampler."""
    family = family or ours.family
    options = {key: value for key, value in (ours.model_options | family.options).items() if value is not None}
    if type(family) is DDPM and family.trained_betas is None and family.beta_schedule not in _COMMON_SCHEDULES:
        options |= {"trained_betas": family.betas.tolist(), "rescale_betas_zero_snr": False}
    return options | {"clip_sample": checkpoint_clips(ours.config)}


def strong_stock_schedulers(ours: BaseScheduler, mu: float | None = None) -> dict[str, Any]:
    """The stock configurations to compare with, by the names that `--scheduler` takes. The first is the plain one."""
    family, found = ours.family.with_mu(mu), {}
    model = stock_model_options(ours, family) | {"clip_sample": bool(ours.config.bounded_data)}
    for name, options in family.stock_schedulers():
        if hasattr(stock := stock_class(name), "step"):
            found[spec_of(name, options)] = stock(**accepted_by(stock, model) | options)
    return found


def spec_of(name: str, options: Mapping[str, Any]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in options.items())}".rstrip(":")


@contextmanager
def to_oneself(scheduler: Any) -> Iterator[Any]:
    """A stock scheduler holds its run's state, so a thread that finds it in use gets a copy."""
    claim = object()
    if _in_use.setdefault(id(scheduler), claim) is not claim:
        yield copy.copy(scheduler)  # `set_timesteps` replaces all that a run changes
        return
    try:
        yield scheduler
    finally:
        del _in_use[id(scheduler)]


def run_scheduler(
    network: NetworkCall,
    scheduler: Any,
    steps: int,
    noise: Tensor,
    conditions: Conditions | None = None,
    generator: Generators = None,
    after_step: StateCallback | None = None,
    progress: Callable[[Tensor], Iterable[Tensor]] = iter,
) -> Tensor:
    """The loop of a stock pipeline, for a scheduler that has no plan."""
    if not hasattr(scheduler, "step"):
        raise ValueError(
            f"{type(scheduler).__name__} has no `step`; use ProbabilityFlowScheduler.from_config(scheduler.config)"
        )
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)  # where the first timestep repeats, stock would begin at the second
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    keywords: dict[str, Any] = {"generator": generator} if takes_generator else {}
    # A stock DDIM keeps a `variance_type` that it inherited, but cannot split the channels.
    knows_variance = isinstance(scheduler, BaseScheduler) or accepted_by(type(scheduler), {"variance_type": None})
    splits = knows_variance and scheduler.config.get("variance_type") in LEARNED_VARIANCES
    scaled = getattr(scheduler, "scale_model_input", lambda sample, _: sample)
    # The scheduler gets the host's copy of each timestep and the network the device's, so neither waits.
    on_device = to_device_async(scheduler.timesteps, noise.device)

    sample = noise * getattr(scheduler, "init_noise_sigma", 1)
    for index, timestep in enumerate(progress(scheduler.timesteps)):
        output = network(scaled(sample, timestep), on_device[index], **conditions or {})
        output = output if splits or output.shape == sample.shape else output[:, : sample.shape[1]]
        sample = scheduler.step(output, timestep, sample, return_dict=False, **keywords)[0]
        if after_step is not None:
            sample = after_step(index, timestep, sample)
    return sample


def nearest_stock_pipeline(unet: Any, scheduler: Any, autoencoder: Any = None) -> Any:
    """A stock pipeline whose scheduler config also records ours, for `GeneralizedDDIMPipeline` to restore."""
    unet = _without_its_path(unet)
    stock = _nearest_stock_scheduler(scheduler) if isinstance(scheduler, BaseScheduler) else scheduler
    if autoencoder is not None:
        return diffusers.LDMPipeline(_without_its_path(autoencoder), unet, stock)
    if isinstance(stock, diffusers.ScoreSdeVeScheduler):
        return diffusers.ScoreSdeVePipeline(unet, stock)
    takes_generator = "generator" in inspect.signature(stock.step).parameters
    runs_as_it_is = takes_generator and getattr(stock, "init_noise_sigma", 1) == 1
    # DDPMPipeline runs a scheduler as it is, but never scales samples. DDIMPipeline makes a DDIM of any that has betas.
    if not hasattr(stock, "betas") or (runs_as_it_is and not isinstance(stock, diffusers.DDIMScheduler)):
        return diffusers.DDPMPipeline(unet, stock)
    pipeline = diffusers.DDIMPipeline(unet, stock)
    pipeline.scheduler = stock
    return pipeline


def _without_its_path(model: Any) -> Any:
    other = copy.copy(model)
    other._internal_dict = FrozenDict({key: value for key, value in model.config.items() if key != "_name_or_path"})
    return other


def _nearest_stock_scheduler(ours: BaseScheduler) -> Any:
    family, config = ours.family, ours.options
    name, options = family.stock_schedulers()[0]
    if type(family) is DDPM:
        name, options = _nearest_for_ddpm(ours, family)
    stock = stock_class(name)
    stock = stock(**accepted_by(stock, stock_model_options(ours) | {"clip_sample": config["clip_sample"]} | options))
    # What the stock config says of the model is not repeated, so that a later edit to it holds.
    shared = {key for key in ours.model_options if key in stock.config and stock.config[key] == config[key]}
    record = {key: value for key, value in ours.config[RECORD].items() if not key.startswith("stock_")}
    options = {key: value for key, value in config.items() if key not in shared}
    stock.register_to_config(**{RECORD: record | {"options": options, "stand_in": name}})
    return stock


def _nearest_for_ddpm(ours: BaseScheduler, family: DDPM) -> tuple[str, dict[str, Any]]:
    config = ours.options
    spacing = config.get("timestep_spacing")
    if spacing not in ("leading", "trailing", "linspace"):
        spacing = "leading" if family.has_untrained_top else "trailing"  # `leading` begins below the top
    options = {"timestep_spacing": spacing, "set_alpha_to_one": config.get("set_alpha_to_one", True)}
    is_fixed = family.variance_type.startswith("fixed")
    if not isinstance(ours, GeneralizedDDIMScheduler):
        if family.has_untrained_top and config["bounded_data"]:  # stock DPM-Solver cannot clip, and would give static
            return "DDIMScheduler", {"timestep_spacing": "trailing", "clip_sample": True}
        return "DPMSolverMultistepScheduler", options | {"solver_order": 2}
    if config["eta"] < 0.5 and is_fixed:
        return "DDIMScheduler", options
    variance = "fixed_large" if config["sigma_hat"] else "fixed_small"
    return "DDPMScheduler", options | ({"variance_type": variance} if is_fixed else {})
