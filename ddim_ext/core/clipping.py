"""Keeping x̂₀ within the data's range.

The true x̂₀ is a mean of data, so it never leaves that range. An ε network's error is σ̄ times as large in
x̂₀, and where the network is weak, that error grows from step to step until the picture is static.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddim_ext.core.denoiser import Call
from ddim_ext.core.tensors import is_free_to_read, per_sample

type Bound = float | Tensor | None  # for all samples, for each, or for none

# A first estimate shows a weak network if its RMS beyond the range exceeds both limits.
_WEAK_SHARE_OF_RANGE = 0.25
_WEAK_SHARE_OF_GAIN = 0.008  # twice the worst of google/ddpm-cifar10-32
_LOWEST_GUARDED_GAIN = 10  # below this, an estimate beyond the range is more likely the work of guidance


@dataclass(frozen=True)
class Clipping:
    """At most one of these is set."""

    bound: float | None = None
    """Clip every estimate."""
    guard: float | None = None
    """Clip only the samples that need it. A strong network's pictures are more accurate unclipped."""
    thresholding: tuple[float, float] | None = None
    """The quantile and the largest bound of dynamic thresholding."""

    def inspects(self, call: Call) -> bool:
        """Whether a run's first estimate, made at this call, could show a weak network."""
        gain = abs(call.output_weight)
        return self.guard is not None and (isinstance(gain, Tensor) or gain >= _LOWEST_GUARDED_GAIN)

    def bound_for(self, first_estimate: Tensor, call: Call) -> Bound:
        """The bound of a whole run, from its first call."""
        if self.guard is None:
            return self.bound
        if first_estimate.ndim != 4:
            return self.guard  # actions and volumes have no decoder that would clamp them
        if not self.inspects(call):
            return None
        gain = abs(call.output_weight)  # from the network's error to the estimate's
        excess = (first_estimate.detach().abs() - self.guard).relu_().square_().mean((1, 2, 3), keepdim=True).sqrt()
        is_weak = (excess > _WEAK_SHARE_OF_RANGE * self.guard) & (excess > _WEAK_SHARE_OF_GAIN * gain)
        is_weak = is_weak & (gain >= _LOWEST_GUARDED_GAIN)
        if is_free_to_read(is_weak) and not is_weak.any():
            return None
        return torch.full_like(excess, torch.inf).masked_fill(is_weak, self.guard)

    def __call__(self, clean: Tensor, bound: Bound) -> Tensor:
        return clamped(clean, bound) if self.thresholding is None else threshold_dynamically(clean, *self.thresholding)


def clamped(values: Tensor, bound: Any) -> Tensor:
    return values if bound is None else values.clamp(-bound, bound)


def clipped_share(bound: Bound) -> float:
    """The share of samples that this bound clips."""
    return bound.isfinite().float().mean().item() if isinstance(bound, Tensor) else float(bound is not None)


def threshold_dynamically(clean: Tensor, quantile: float, max_value: float) -> Tensor:
    """Rescale each sample so that this quantile of |x̂₀| is at most 1 (Saharia et al., arXiv 2205.11487)."""
    bound = per_sample(clean.flatten(1).abs().quantile(quantile, dim=1).clamp(1, max_value), clean)
    return clean.clamp(-bound, bound) / bound
