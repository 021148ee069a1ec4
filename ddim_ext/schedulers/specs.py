"""Schedulers named in text, such as `ddim:eta=0.5,timestep_spacing=quadratic`."""

import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ddim_ext.checkpoints import Checkpoint
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.calibrated import CalibratedScheduler
from ddim_ext.schedulers.config import MODEL_KEYS, checkpoint_clips, record_of, stock_class
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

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
    return OUR_CLASSES.get(str(name), ProbabilityFlowScheduler).from_config(config)


def named_scheduler(spec: str, config: Mapping[str, Any], **overrides: Any) -> Any:
    """Build `NAME[:option=value,...]` for the model that `config` describes, or load a folder's or Hub id's."""
    name, _, listed = str(spec).partition(":")
    if name not in _SHORT_NAMES and ("/" in name or Path(spec).is_dir()):
        saved = saved_scheduler(Checkpoint(spec).scheduler_config())
        if not saved.betas.equal(saved_scheduler(config).betas):
            raise ValueError(f"the scheduler in {spec} was made for a model with another noise schedule")
        return saved.from_config(saved.config, **overrides)
    options = dict(_parse_option(item) for item in listed.split(",") if item) | overrides
    if name in _SHORT_NAMES:
        ours, preset = _SHORT_NAMES[name]
        return ours.from_config(config, **preset | options)
    stock = stock_class(name)
    if stock is None:
        raise ValueError(
            f"unknown scheduler {name!r}; use one of {', '.join(_SHORT_NAMES)}, "
            "a diffusers class such as UniPCMultistepScheduler, or a calibration's folder"
        )
    accepted = inspect.signature(stock).parameters
    if unknown := options.keys() - accepted.keys():
        raise ValueError(f"{name} has no option {', '.join(sorted(unknown))}")
    if "beta_schedule" not in accepted:
        raise ValueError(f"{name} does not take a beta schedule, so it cannot sample this model")
    saved = saved_scheduler(config)
    if saved.is_variance_exploding:
        raise ValueError(f"{name} cannot sample a variance-exploding checkpoint; use ode, heun or euler")
    if not isinstance(saved, GeneralizedDDIMScheduler) and record_of(config):
        # The solver's settings in such a config are ours or a stand-in's, and no one chose them for this class.
        config = {key: saved.config[key] for key in MODEL_KEYS} | {"clip_sample": checkpoint_clips(config)}
    try:
        scheduler = stock.from_config({key: value for key, value in config.items() if key in accepted}, **options)
        # Stock classes check little until they step.
        trial, blank = copy.deepcopy(scheduler), torch.zeros(1, 1, 2, 2)
        trial.set_timesteps(min(5, len(saved)))
        with torch.random.fork_rng(devices=[]):
            trial.step(blank, trial.timesteps[0], trial.scale_model_input(blank, trial.timesteps[0]))
    except (NotImplementedError, TypeError, AttributeError) as error:
        raise ValueError(f"{spec} cannot sample this model: {error}") from error
    return scheduler


def _parse_option(item: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise ValueError(f"a scheduler option is written name=value; got {item!r}")
    try:
        return key, json.loads(text.lower())
    except json.JSONDecodeError:
        return key, text
