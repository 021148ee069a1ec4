"""Runs a plan on a network, as one CUDA graph where that is possible."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.plans import Plan, Step, sample
from ddim_ext.core.tensors import to_device_async
from ddim_ext.models.unets import label_conditions
from ddim_ext.runtime.network import Network

Generators = torch.Generator | list[torch.Generator] | None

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
) -> Tensor:
    noise_values = len(plan) * start.numel() * plan.is_stochastic
    fits_a_graph = len(plan) <= _REPLAYED_CALLS and noise_values <= _REPLAYED_NOISE_VALUES
    if after_step is None and isinstance(network, Network) and network.can_replay and fits_a_graph:
        return _replay(network, plan, start, class_labels, generator)
    return sample(
        denoiser_of(network),
        plan,
        start.to(device),
        label_conditions(class_labels),
        step_noise=(lambda _: randn_tensor(start.shape, generator, device, start.dtype))
        if plan.is_stochastic
        else None,
        after_step=after_step,
        progress=progress,
    )


def _replay(network: Network, plan: Plan, start: Tensor, class_labels: Tensor | None, generator: Generators) -> Tensor:
    device, noise = network.device, None
    if plan.is_stochastic:
        # Drawn before anything is copied, while the device may still be busy with the last batch.
        source = generator[0].device if isinstance(generator, list) else generator.device if generator else device
        draws = [randn_tensor(start.shape, generator, source, start.dtype) for _ in range(len(plan))]
        noise = torch.stack(draws).to(device)

    def loop(call: NetworkCall, first: Tensor, labels: Tensor | None, drawn: Tensor | None) -> Tensor:
        step_noise = None if drawn is None else drawn.__getitem__
        return sample(denoiser_of(call), plan, first, label_conditions(labels), step_noise=step_noise)

    labels = None if class_labels is None else to_device_async(class_labels, device)
    return network.replay(plan, loop, len(plan), start.to(device), labels, noise)
