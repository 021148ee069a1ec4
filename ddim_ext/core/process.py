"""The forward process x_t = α_t x₀ + σ_t ε, and what follows from it in closed form."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

PREDICTION_TYPES = ("epsilon", "sample", "v_prediction", "score")

_ALPHA_BAR_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "squaredcos_cap_v2": lambda u: torch.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2,
    "exp": lambda u: torch.exp(-12 * u),
    "laplace": lambda u: torch.sigmoid(
        torch.where(u <= 0.5, -0.5, 0.5) * torch.log(1 - 2 * (0.5 - u).abs() + 1e-6)
    ).sqrt(),
}
BETA_SCHEDULES = ("linear", "scaled_linear", "sigmoid", *_ALPHA_BAR_CURVES)


class Level(NamedTuple):
    """One or more noise levels, with α² + σ² = 1."""

    alpha: Tensor
    sigma: Tensor

    @classmethod
    def from_alpha_bar(cls, alpha_bar: Tensor) -> "Level":
        return cls(alpha_bar.sqrt(), (1 - alpha_bar).sqrt())

    @classmethod
    def from_sigma_bar(cls, sigma_bar: Tensor) -> "Level":
        return cls((1 + sigma_bar**2).rsqrt(), (1 + sigma_bar**-2).rsqrt())

    @property
    def sigma_bar(self) -> Tensor:
        """The noise scale σ / α in variance-exploding coordinates."""
        return self.sigma / self.alpha

    def at(self, index: Tensor | int | slice) -> "Level":
        return Level(self.alpha[index], self.sigma[index])

    def like(self, samples: Tensor) -> "Level":
        """Shaped to scale a batch, on its device and in float32 or better."""
        return Level(per_sample(self.alpha, samples), per_sample(self.sigma, samples))


def working_dtype(samples: Tensor) -> torch.dtype:
    """Half precision rounds the coefficients of small noise levels to zero."""
    return torch.promote_types(samples.dtype, torch.float32)


def sent(values: Tensor, device: torch.device) -> Tensor:
    """On `device`. A plain copy to a GPU would make the host wait for all the work queued there."""
    return values.to(device, non_blocking=device.type == "cuda")


def without_autocast(samples: Tensor) -> torch.autocast:
    """For work whose precision is not the caller's to lower."""
    return torch.autocast("cpu" if samples.is_meta else samples.device.type, enabled=False)


def per_sample(values: Tensor, samples: Tensor) -> Tensor:
    """One value, or one for each sample, shaped to broadcast over `samples`."""
    return sent(values.to(working_dtype(samples)), samples.device).reshape(-1, *[1] * (samples.ndim - 1))


def named_betas(name: str, count: int, start: float, end: float) -> Tensor:
    """The float32 betas that stock diffusers builds for this `beta_schedule`."""
    if name == "linear":
        return torch.linspace(start, end, count, dtype=torch.float32)
    if name == "scaled_linear":
        return torch.linspace(start**0.5, end**0.5, count, dtype=torch.float32) ** 2
    if name == "sigmoid":
        return torch.linspace(-6, 6, count, dtype=torch.float32).sigmoid() * (end - start) + start
    alpha_bar = _ALPHA_BAR_CURVES[name](torch.arange(count + 1, dtype=torch.float64) / count)
    return betas_from_alpha_bar(alpha_bar)[1:].clamp(max=0.999).float()


def betas_from_alpha_bar(alpha_bar: Tensor) -> Tensor:
    return 1 - torch.cat([alpha_bar[:1], alpha_bar[1:] / alpha_bar[:-1]])


def with_zero_terminal_snr(betas: Tensor) -> Tensor:
    """Shift and scale α so that the last level is pure noise (Lin et al., arXiv 2305.08891)."""
    alpha = torch.cumprod(1 - betas, dim=0).sqrt()
    alpha = (alpha - alpha[-1]) * (alpha[0] / (alpha[0] - alpha[-1]))
    return betas_from_alpha_bar(alpha**2)


def diffuse(clean: Tensor, noise: Tensor, level: Level) -> Tensor:
    return level.alpha * clean + level.sigma * noise


def velocity(clean: Tensor, noise: Tensor, level: Level) -> Tensor:
    return level.alpha * noise - level.sigma * clean


def clean_weights(prediction_type: str, level: Level) -> tuple[Tensor, Tensor]:
    """The (p, q) for which x̂₀ = p · x_t + q · network output."""
    alpha, sigma = level
    if prediction_type == "epsilon":
        return 1 / alpha, -sigma / alpha
    if prediction_type == "v_prediction":
        return alpha, -sigma
    if prediction_type == "score":  # of x̄ = x / α, so ε = −σ̄ · score
        return 1 / alpha, level.sigma_bar**2
    return torch.zeros_like(alpha), torch.ones_like(alpha)


def threshold_dynamically(clean: Tensor, quantile: float, max_value: float) -> Tensor:
    """Rescale each sample so that this quantile of |x̂₀| is at most 1 (Saharia et al., arXiv 2205.11487)."""
    bound = per_sample(clean.flatten(1).abs().quantile(quantile, dim=1).clamp(1, max_value), clean)
    return clean.clamp(-bound, bound) / bound


def transition_std(start: Level, end: Level) -> Tensor:
    """σ̂: the noise that the forward process adds between `end` and the noisier `start`."""
    return (1 - (start.alpha / end.alpha) ** 2).clamp(min=0).sqrt()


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
