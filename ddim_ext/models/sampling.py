"""Runs a plan on a network, as one CUDA graph where that is possible."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.plans import Plan, Step, sample
from ddim_ext.core.tensors import to_device_async
from ddim_ext.models.guidance import Guidance, guided
from ddim_ext.models.unets import label_conditions
from ddim_ext.runtime.fast_path import FastPath
from ddim_ext.runtime.network import Network, call_unet

type Generators = torch.Generator | list[torch.Generator] | None
type StateCallback = Callable[
    [int, Tensor, Tensor], Tensor
]  # from a step's index, timestep and state to the next state

# A longer loop, or one with more noise to hold, replays call by call.
_REPLAYED_CALLS = 100
_REPLAYED_NOISE_VALUES = 2**28


def run_plan(
    network: NetworkCall,
    plan: Plan,
    start: Tensor,
    device: torch.device,
    class_labels: Tensor | None = None,
    generator: Generators = None,
    after_step: Callable[[int, Step], Tensor | None] | None = None,
    progress: Callable[[Any], Iterable[Any]] = iter,
    guidance: Guidance | None = None,
) -> Tensor:
    noise_values = len(plan) * start.numel() * plan.is_stochastic
    fits_a_graph = len(plan) <= _REPLAYED_CALLS and noise_values <= _REPLAYED_NOISE_VALUES
    path = network.path if isinstance(network, Network) else None
    if after_step is None and path is not None and path.can_replay and fits_a_graph:
        return _replay(path, plan, start, device, class_labels, generator, guidance)
    return sample(
        denoiser_of(guided(network, guidance)),
        plan,
        start.to(device),
        label_conditions(class_labels),
        step_noise=step_noise_for(plan, start, generator, device),
        after_step=after_step,
        progress=progress,
    )


def following(plan: Plan, callback: StateCallback | None) -> Callable[[int, Step], Tensor] | None:
    return None if callback is None else lambda index, step: callback(index, plan.timesteps[index], step.state)


def step_noise_for(
    plan: Plan, like: Tensor, generator: Generators, device: torch.device
) -> Callable[[int], Tensor] | None:
    return (lambda _: randn_tensor(like.shape, generator, device, like.dtype)) if plan.is_stochastic else None


def _replay(
    path: FastPath,
    plan: Plan,
    start: Tensor,
    device: torch.device,
    class_labels: Tensor | None,
    generator: Generators,
    guidance: Guidance | None,
) -> Tensor:
    noise = None
    if plan.is_stochastic:
        # Drawn before anything is copied, while the device may still be busy with the last batch.
        source = generator[0].device if isinstance(generator, list) else generator.device if generator else device
        draws = [randn_tensor(start.shape, generator, source, start.dtype) for _ in range(len(plan))]
        noise = torch.stack(draws).to(device)

    def loop(call: NetworkCall, first: Tensor, labels: Tensor | None, drawn: Tensor | None) -> Tensor:
        step_noise = None if drawn is None else drawn.__getitem__
        return sample(
            denoiser_of(guided(partial(call_unet, call), guidance)),
            plan,
            first,
            label_conditions(labels),
            step_noise=step_noise,
        )

    labels = None if class_labels is None else to_device_async(class_labels, device)
    shape = torch.Size((len(start) * (2 if guidance else 1), *start.shape[1:]))
    return path.replay((plan, guidance), loop, len(plan), shape, start.to(device), labels, noise)
