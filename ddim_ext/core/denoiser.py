"""A model as a denoiser: a function from a noisy sample, a noise level and its conditions to x̂₀."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ddim_ext.core.tensors import combine

type Conditions = Mapping[str, Any]
type NetworkCall = Callable[..., Tensor]  # network(sample, timestep, **conditions)


class Call(NamedTuple):
    """A noise level as one family's network sees it. Fields are floats, or tensors that broadcast over the batch."""

    timestep: Any
    sigma_bar: Any
    input_scale: Any
    sample_weight: Any
    """x̂₀ = sample_weight · sample + output_weight · the network's output."""
    output_weight: Any


class Estimate(NamedTuple):
    clean: Tensor
    variance_output: Tensor | None = None
    """The second half of the channels, from a network that also predicts a variance."""


type Denoiser = Callable[[Tensor, Call, Conditions], Estimate]


def denoiser_of(network: NetworkCall) -> Denoiser:
    def denoise(sample: Tensor, call: Call, conditions: Conditions) -> Estimate:
        return estimate_from(network(scaled_input(sample, call), call.timestep, **conditions), sample, call)

    return denoise


def scaled_input(sample: Tensor, call: Call) -> Tensor:
    return sample if isinstance(call.input_scale, float) and call.input_scale == 1 else sample * call.input_scale


def estimate_from(output: Tensor, sample: Tensor, call: Call) -> Estimate:
    """What a network's output stands for. `sample` is in float32 or better."""
    variance_output = None
    if output.shape != sample.shape:
        if sample.ndim < 2 or output.shape != (len(sample), 2 * sample.shape[1], *sample.shape[2:]):
            raise ValueError(f"a model output of shape {tuple(output.shape)} cannot step {tuple(sample.shape)}")
        output, variance_output = output.chunk(2, dim=1)
    return Estimate(combine((call.sample_weight, call.output_weight), (sample, output)), variance_output)
