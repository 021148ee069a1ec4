"""The loop that calls the network, for any scheduler."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.schedulers.base import LEARNED_VARIANCES, BaseScheduler

Generators = torch.Generator | list[torch.Generator] | None
NetworkCall = Callable[[Tensor, Tensor, Tensor | None], Tensor]

DEFAULT_STEPS = 20


def step_count(scheduler: Any, requested: int | None) -> int:
    """The requested steps once checked, or else the scheduler's own."""
    total = scheduler.config.num_train_timesteps
    if requested is None:
        requested = getattr(scheduler, "default_steps", None) or min(DEFAULT_STEPS, total)
    checks.whole_number("num_inference_steps", requested, 1, total)
    return requested


def call_count(scheduler: Any, steps: int) -> int:
    """Network calls for one image, which exceed the steps for solvers such as Heun."""
    scheduler.set_timesteps(steps)
    return len(scheduler.timesteps)


def run_scheduler(
    network: NetworkCall,
    scheduler: Any,
    sample: Tensor,
    class_labels: Tensor | None = None,
    generator: Generators = None,
    after_step: Callable[[int, Tensor, Tensor], Tensor] | None = None,
    progress: Callable[[Tensor], Iterable[Tensor]] = iter,
) -> Tensor:
    """Take `sample` over the grid that the scheduler's `set_timesteps` chose."""
    if not hasattr(scheduler, "step"):
        raise ValueError(
            f"{type(scheduler).__name__} has no `step`; use ProbabilityFlowScheduler.from_config(scheduler.config)"
        )
    keywords = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    # A stock DDIM keeps a `variance_type` that it inherited, but cannot split the channels.
    knows_variance = (
        isinstance(scheduler, BaseScheduler) or "variance_type" in inspect.signature(type(scheduler)).parameters
    )
    channels = None if knows_variance and scheduler.config.variance_type in LEARNED_VARIANCES else sample.shape[1]
    # The scheduler gets the host's copy of each timestep and the network the device's, so neither waits.
    device_timesteps = scheduler.timesteps.to(sample.device)

    sample = sample * scheduler.init_noise_sigma
    for index, timestep in enumerate(progress(scheduler.timesteps)):
        output = network(scheduler.scale_model_input(sample, timestep), device_timesteps[index], class_labels)
        sample = scheduler.step(output[:, :channels], timestep, sample, return_dict=False, **keywords)[0]
        if after_step is not None:
            sample = after_step(index, timestep, sample)
    return sample
