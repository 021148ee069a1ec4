"""Which sampler a job's model needs."""

import torch

from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.options import RuntimeOptions
from ddim_ext.samplers.base import Sampler
from ddim_ext.samplers.stock import StockSampler
from ddim_ext.samplers.unet import UNetSampler
from ddim_ext.schedulers.config import is_a_students
from ddim_ext.specs import checkpoint_named


def open_sampler(model: str, options: RuntimeOptions, device: torch.device) -> Sampler:
    checkpoint = _checkpoint_of(model, options)
    kind = StockSampler if checkpoint.weights_source.is_other_pipeline else UNetSampler
    return kind(checkpoint, options, device)


def open_unet_sampler(model: str, options: RuntimeOptions, device: torch.device) -> UNetSampler:
    return UNetSampler(_checkpoint_of(model, options), options, device)


def _checkpoint_of(model: str, options: RuntimeOptions) -> Checkpoint:
    """A student's scheduler is nothing without its weights, so one that is named as the scheduler is the model."""
    checkpoint, named = Checkpoint(model), checkpoint_named(getattr(options, "scheduler", None))
    return named if named and named.has_weights and is_a_students(named.scheduler_config()) else checkpoint
