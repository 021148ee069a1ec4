"""DDPM's noise schedules, as stock diffusers builds them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_ALPHA_BAR_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "squaredcos_cap_v2": lambda u: torch.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2,
    "exp": lambda u: torch.exp(-12 * u),
    "laplace": lambda u: torch.sigmoid(
        torch.where(u <= 0.5, -0.5, 0.5) * torch.log(1 - 2 * (0.5 - u).abs() + 1e-6)
    ).sqrt(),
}
BETA_SCHEDULES = ("linear", "scaled_linear", "sigmoid", *_ALPHA_BAR_CURVES)


def named_betas(name: str, count: int, start: float, end: float) -> Tensor:
    """The float32 betas of this `beta_schedule`."""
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
