"""Schedulers for a checkpoint: the one that it was saved with, or one named in text,
such as `ddim:eta=0.5,timestep_spacing=quadratic`."""

import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.families import Family, family_of
from ddim_ext.core.families.ddpm import DDPM
from ddim_ext.core.families.flow import Flow
from ddim_ext.models.checkpoints import IS_LATENT, Checkpoint
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.config import is_a_students, record_of, stock_class
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import call_count
from ddim_ext.schedulers.stock import accepted_by, stock_model_options

OUR_CLASSES: dict[str, type[BaseScheduler]] = {
    each.__name__: each for each in (CalibratedScheduler, GeneralizedDDIMScheduler, ProbabilityFlowScheduler)
}
_SHORT_NAMES: dict[str, tuple[type[BaseScheduler], dict[str, Any]]] = {
    "ode": (ProbabilityFlowScheduler, {"solver": "multistep"}),
    "euler": (ProbabilityFlowScheduler, {"solver": "euler"}),
    "heun": (ProbabilityFlowScheduler, {"solver": "heun"}),
    "ddim": (GeneralizedDDIMScheduler, {"eta": 0.0, "sigma_hat": False}),
    "ddpm": (GeneralizedDDIMScheduler, {"eta": 1.0, "sigma_hat": False}),
    "sigma_hat": (GeneralizedDDIMScheduler, {"eta": 1.0, "sigma_hat": True}),
    **{name: (each, {}) for name, each in OUR_CLASSES.items()},
}


def saved_scheduler(config: Mapping[str, Any]) -> BaseScheduler:
    """The scheduler of ours that a checkpoint was saved with, or else the default ODE solver."""
    name, record = config.get("_class_name", ""), record_of(config)
    if record.get("stand_in") == name:
        name = record.get("scheduler")
    ours = OUR_CLASSES.get(str(name), ProbabilityFlowScheduler)
    says_if_bounded = name == record.get("scheduler") and "bounded_data" in {*config, *record.get("options", {})}
    return ours.from_config(config) if says_if_bounded else _for_pixels(ours, config)


def default_solver(config: Mapping[str, Any], **overrides: Any) -> ProbabilityFlowScheduler:
    """The ODE solver for a checkpoint's model, whatever sampler it was saved with."""
    return ProbabilityFlowScheduler.default_for(
        config, **{} if config.get(IS_LATENT) else {"bounded_data": True}, **overrides
    )


def model_config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The scheduler config that describes a checkpoint's model. A calibration's copy yields to a corrected original."""
    config, base = checkpoint.model_config(), checkpoint.weights_source
    if base is not checkpoint and base.is_local and not is_same_schedule(config, base.model_config()):
        return base.model_config()
    return config if base is checkpoint or not base.is_latent else config | {IS_LATENT: True}


def scheduler_in(checkpoint: Checkpoint, model_config: Mapping[str, Any]) -> BaseScheduler:
    """The scheduler that a checkpoint samples with, once it is known to suit this model."""
    config = checkpoint.scheduler_config()
    if is_a_students(config) and not is_a_students(model_config):
        raise ValueError(f"the scheduler in {checkpoint.name} is a distilled student's, and needs that one's weights")
    if config != model_config and not is_same_schedule(config, model_config):
        raise ValueError(
            f"the scheduler in {checkpoint.name} was made for a model with another noise schedule or prediction_type"
        )
    return saved_scheduler(config)


def checkpoint_named(spec: str | None) -> Checkpoint | None:
    """The folder or Hub id that a scheduler's name stands for, if it is one."""
    name = str(spec).partition(":")[0]
    is_place = spec is not None and name not in _SHORT_NAMES and ("/" in name or Path(spec).is_dir())
    return Checkpoint(str(spec)) if is_place else None


def _for_pixels(ours: type[BaseScheduler], config: Mapping[str, Any], **options: Any) -> BaseScheduler:
    """Pixels are bounded, whatever the config says of clipping."""
    if not config.get(IS_LATENT):
        options.setdefault("bounded_data", None if options.get("clip_sample") is False else True)
    return ours.from_config(config, **options)


def named_scheduler(spec: str, config: Mapping[str, Any], **overrides: Any) -> Any:
    """Build `NAME[:option=value,...]` for the model that `config` describes, or load a folder's or Hub id's."""
    name, _, listed = str(spec).partition(":")
    if checkpoint := checkpoint_named(spec):
        saved = scheduler_in(checkpoint, config)
        return saved.from_config(saved.config, **overrides)
    options = dict(_parse_option(item) for item in listed.split(",") if item) | overrides
    if name in _SHORT_NAMES:
        ours, preset = _SHORT_NAMES[name]
        return _for_pixels(ours, config, **preset | options)
    stock = stock_class(name)
    if stock is None:
        raise ValueError(
            f"unknown scheduler {name!r}; use one of {', '.join(_SHORT_NAMES)}, "
            "a diffusers class such as UniPCMultistepScheduler, or a calibration's folder"
        )
    accepted = inspect.signature(stock).parameters
    if unknown := options.keys() - accepted.keys():
        raise ValueError(f"{name} has no option {', '.join(sorted(unknown))}")
    saved = saved_scheduler(config)
    if record_of(config) and not (isinstance(saved, GeneralizedDDIMScheduler) and type(saved.family) is DDPM):
        # The solver's settings in such a config are ours or a stand-in's, and no one chose them for this class.
        config = stock_model_options(saved)
    if isinstance(saved.family, Flow) and name != config.get("_class_name"):
        # Flow Euler's config does not say that it is a flow's, and other classes must be told.
        config = {
            "prediction_type": "flow_prediction",
            "use_flow_sigmas": True,
            "flow_shift": saved.family.shift,
        } | dict(config)
    try:
        scheduler = stock.from_config(accepted_by(stock, config), **options)
        _require_family(name, scheduler, saved.family)
        # Stock classes check little until they step.
        trial, blank = copy.deepcopy(scheduler), torch.zeros(1, 1, 2, 2)
        call_count(trial, min(5, saved.family.max_steps))
        with torch.random.fork_rng(devices=[]):
            scaled = getattr(trial, "scale_model_input", lambda sample, _: sample)
            trial.step(blank, trial.timesteps[0], scaled(blank, trial.timesteps[0]))
    except (NotImplementedError, TypeError, AttributeError) as error:
        raise ValueError(f"{spec} cannot sample this model: {error}") from error
    return scheduler


def _require_family(name: str, stock: Any, family: Family) -> None:
    own = stock.config
    is_of_the_family = family_of(own) is type(family) and (type(family) is not DDPM or "beta_schedule" in own)
    if not is_of_the_family or not hasattr(stock, "step"):
        needs = "a beta schedule" if type(family) is DDPM else "its options"
        raise ValueError(f"{name} cannot sample {family.name} models: it does not take {needs}; use ode, heun or euler")


def is_same_schedule(*configs: Mapping[str, Any]) -> bool:
    first, second = (saved_scheduler(config).family for config in configs)
    if isinstance(first, DDPM) and isinstance(second, DDPM):
        return first.prediction_type == second.prediction_type and first.betas.float().equal(second.betas.float())
    return first.options == second.options


def _parse_option(item: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise ValueError(f"a scheduler option is written name=value; got {item!r}")
    try:
        return key, json.loads(text.lower())
    except json.JSONDecodeError:
        return key, text
