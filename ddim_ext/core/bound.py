"""The terms of DDPM's variational bound (Ho et al., arXiv 2006.11239), in bits per dimension for each image."""

import math

import torch
from torch import Tensor

_HALF_BIN = 1 / 255  # of 8-bit pixels on [−1, 1]


def gaussian_kl(mean_gap: Tensor, variance: Tensor, model_variance: Tensor) -> Tensor:
    """KL(N(μ, variance) ‖ N(μ + mean_gap, model_variance))."""
    ratio = variance / model_variance
    return _bits((ratio - 1 - ratio.log() + mean_gap.square() / model_variance) / 2)


def discretised_gaussian_nll(clean: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """−log of a Gaussian's mass on each pixel's 8-bit bin. The outer bins reach to infinity."""
    std = variance.sqrt()
    upper = ((clean - mean + _HALF_BIN) / std).where(clean < 1 - _HALF_BIN, torch.inf)
    lower = ((clean - mean - _HALF_BIN) / std).where(clean > -1 + _HALF_BIN, -torch.inf)
    # Reflected into the lower tail, where log Φ keeps its digits.
    log_upper, log_lower = torch.special.log_ndtr(upper.minimum(-lower)), torch.special.log_ndtr(lower.minimum(-upper))
    return _bits(-log_upper - torch.log(-torch.expm1(log_lower - log_upper)))


def _bits(nats: Tensor) -> Tensor:
    return nats.flatten(1).mean(1) / math.log(2)
