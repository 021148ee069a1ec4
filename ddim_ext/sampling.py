"""The loop that calls the network, for any scheduler."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.process import sent
from ddim_ext.runtime import Network
from ddim_ext.schedulers.base import LEARNED_VARIANCES, BaseScheduler
from ddim_ext.schedulers.calibrated import CalibratedScheduler
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.inversion import InverseScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

Generators = torch.Generator | list[torch.Generator] | None
NetworkCall = Callable[[Tensor, Tensor, Tensor | None], Tensor]

DEFAULT_STEPS = 20

_REPLAYED_CLASSES = (CalibratedScheduler, GeneralizedDDIMScheduler, InverseScheduler, ProbabilityFlowScheduler)
# A longer loop, or one with more noise to hold, replays call by call.
_REPLAYED_CALLS = 100
_REPLAYED_NOISE_VALUES = 2**28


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
    device_timesteps: Tensor | None = None,
    step_noise: Tensor | None = None,
) -> Tensor:
    """Take `sample` over the grid that the scheduler's `set_timesteps` chose.

    Given the grid on the device and any noise drawn beforehand, the loop needs nothing from the host.
    """
    if not hasattr(scheduler, "step"):
        raise ValueError(
            f"{type(scheduler).__name__} has no `step`; use ProbabilityFlowScheduler.from_config(scheduler.config)"
        )
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    keywords: dict[str, Any] = {"generator": generator} if takes_generator else {}
    # A stock DDIM keeps a `variance_type` that it inherited, but cannot split the channels.
    knows_variance = (
        isinstance(scheduler, BaseScheduler) or "variance_type" in inspect.signature(type(scheduler)).parameters
    )
    channels = None if knows_variance and scheduler.config.variance_type in LEARNED_VARIANCES else sample.shape[1]
    # The scheduler gets the host's copy of each timestep and the network the device's, so neither waits.
    if device_timesteps is None:
        device_timesteps = sent(scheduler.timesteps, sample.device)

    sample = sample * scheduler.init_noise_sigma
    for index, timestep in enumerate(progress(scheduler.timesteps)):
        output = network(scheduler.scale_model_input(sample, timestep), device_timesteps[index], class_labels)
        if step_noise is not None:
            keywords["variance_noise"] = step_noise[index]
        sample = scheduler.step(output[:, :channels], timestep, sample, return_dict=False, **keywords)[0]
        if after_step is not None:
            sample = after_step(index, timestep, sample)
    return sample


def is_replayable(scheduler: Any, start: Tensor) -> bool:
    """Whether the whole loop fits a CUDA graph. Stock schedulers and subclasses may read from the device."""
    calls = len(scheduler.timesteps)
    noise_values = calls * start.numel() if scheduler.config.get("eta") else 0
    return type(scheduler) in _REPLAYED_CLASSES and calls <= _REPLAYED_CALLS and noise_values <= _REPLAYED_NOISE_VALUES


def replay_scheduler(
    network: Network, scheduler: BaseScheduler, start: Tensor, class_labels: Tensor | None, generator: Generators
) -> Tensor:
    """`run_scheduler` as one CUDA graph."""
    own = copy.copy(scheduler)  # the graph outlives the next `set_timesteps`
    device, noise = network.device, None
    if own.config.get("eta"):
        # Drawn before anything is copied, while the device may still be busy with the last batch.
        source = generator[0].device if isinstance(generator, list) else generator.device if generator else device
        noise = torch.stack([randn_tensor(start.shape, generator, source, start.dtype) for _ in own.timesteps]).to(
            device
        )

    def loop(call: NetworkCall, sample: Tensor, labels: Tensor | None, grid: Tensor, drawn: Tensor | None) -> Tensor:
        return run_scheduler(call, own, sample, labels, device_timesteps=grid, step_noise=drawn)

    grid = sent(own.timesteps, device)
    labels = None if class_labels is None else sent(class_labels, device)
    return network.replay(repr(dict(own.config)), loop, len(grid), start.to(device), labels, grid, noise)
