"""The stock pipeline and scheduler nearest to ours, so that what we save loads in plain diffusers."""

import copy
import inspect
from typing import Any

import diffusers
from diffusers.configuration_utils import FrozenDict

from ddim_ext.core.grids import STOCK_SPACINGS
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.config import MODEL_KEYS, RECORD
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler

_COMMON_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")


def nearest_stock_pipeline(unet: Any, scheduler: Any) -> Any:
    """A stock pipeline whose scheduler config also records ours, for `GeneralizedDDIMPipeline` to restore."""
    unet = copy.copy(unet)
    unet._internal_dict = FrozenDict(
        {key: value for key, value in unet.config.items() if key != "_name_or_path"}
    )  # a local path
    stock = _nearest_stock_scheduler(scheduler) if isinstance(scheduler, BaseScheduler) else scheduler
    if isinstance(stock, diffusers.ScoreSdeVeScheduler):
        return diffusers.ScoreSdeVePipeline(unet, stock)
    takes_generator = "generator" in inspect.signature(stock.step).parameters
    # DDPMPipeline runs a scheduler as it is, but never scales samples. DDIMPipeline makes a DDIM of any.
    if takes_generator and stock.init_noise_sigma == 1 and not isinstance(stock, diffusers.DDIMScheduler):
        return diffusers.DDPMPipeline(unet, stock)
    pipeline = diffusers.DDIMPipeline(unet, stock)
    pipeline.scheduler = stock
    return pipeline


def _nearest_stock_scheduler(ours: BaseScheduler) -> Any:
    config = dict(ours.config)
    if config.get("timestep_spacing") not in STOCK_SPACINGS:
        config["timestep_spacing"] = "trailing"
    if config["trained_betas"] is None and config["beta_schedule"] not in _COMMON_SCHEDULES:
        config |= {"trained_betas": ours.betas.tolist(), "rescale_betas_zero_snr": False}

    if ours.is_variance_exploding:
        stock_class = diffusers.ScoreSdeVeScheduler
    elif not isinstance(ours, GeneralizedDDIMScheduler):
        stock_class, config["solver_order"] = diffusers.DPMSolverMultistepScheduler, 2
    elif config["eta"] < 0.5 and config["variance_type"].startswith("fixed"):
        stock_class = diffusers.DDIMScheduler
    else:
        stock_class = diffusers.DDPMScheduler
        if config["variance_type"].startswith("fixed"):
            config["variance_type"] = "fixed_large" if config["sigma_hat"] else "fixed_small"

    accepted = inspect.signature(stock_class).parameters
    stock = stock_class(**{key: value for key, value in config.items() if key in accepted})
    # What the stock config says of the model is not repeated, so that a later edit to it holds.
    shared = {key for key in MODEL_KEYS if key in stock.config and stock.config[key] == ours.config[key]}
    options = {key: value for key, value in ours.config.items() if not key.startswith("_") and key not in shared}
    stock.register_to_config(**{RECORD: ours.config[RECORD] | {"options": options, "stand_in": stock_class.__name__}})
    return stock
