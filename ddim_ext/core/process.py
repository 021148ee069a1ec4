"""The forward process x = α x₀ + σ ε, and what follows from it in closed form for every family."""

from typing import NamedTuple

import torch
from torch import Tensor

from ddim_ext.core.tensors import per_sample


class Level(NamedTuple):
    """One or more noise levels."""

    alpha: Tensor
    sigma: Tensor

    @classmethod
    def variance_preserving(cls, sigma_bar: Tensor) -> Level:
        """The level of this σ̄ with α² + σ² = 1."""
        return cls((1 + sigma_bar**2).rsqrt(), (1 + sigma_bar**-2).rsqrt())

    @property
    def sigma_bar(self) -> Tensor:
        """The noise scale σ / α, which means the same in every family."""
        return self.sigma / self.alpha

    @property
    def norm(self) -> Tensor:
        """A sample divided by this is variance-preserving."""
        return torch.hypot(self.alpha, self.sigma)

    def cast_like(self, samples: Tensor) -> Level:
        """Shaped to scale a batch, on its device and in float32 or better."""
        return Level(per_sample(self.alpha, samples), per_sample(self.sigma, samples))


def karras_levels(count: int, top: float, bottom: float, rho: float = 7) -> Tensor:
    """Values of σ̄ by Karras et al., arXiv 2206.00364, equation 5."""
    return torch.linspace(top ** (1 / rho), bottom ** (1 / rho), count, dtype=torch.float64) ** rho


def diffuse(clean: Tensor, noise: Tensor, level: Level) -> Tensor:
    return level.alpha * clean + level.sigma * noise


def transition_std(start: Level, end: Level) -> Tensor:
    """σ̂: the noise that the forward process adds between `end` and the noisier `start`."""
    return (start.sigma**2 - (start.alpha * end.sigma_bar) ** 2).clamp(min=0).sqrt()


class Posterior(NamedTuple):
    """q(x_s | x_t, x₀) = N(noisy_weight · x_t + clean_weight · x₀, std²)."""

    noisy_weight: Tensor
    clean_weight: Tensor
    std: Tensor


def posterior(start: Level, end: Level, eta: float) -> Posterior:
    """The non-Markovian posterior of Song et al. (arXiv 2010.02502), equations 12 and 16."""
    std = eta * end.sigma / start.sigma * transition_std(start, end)
    noisy_weight = (end.sigma**2 - std**2).clamp(min=0).sqrt() / start.sigma
    return Posterior(noisy_weight, end.alpha - noisy_weight * start.alpha, std)


def learned_variance(variance_type: str, output: Tensor, small: Tensor, large: Tensor) -> Tensor:
    """The variance that a network's second half of channels stands for (Nichol and Dhariwal, arXiv 2102.09672)."""
    if variance_type == "learned":
        return output.clamp(min=0)
    share = (output + 1) / 2
    return torch.exp(share * large.clamp(min=1e-20).log() + (1 - share) * small.clamp(min=1e-20).log())
