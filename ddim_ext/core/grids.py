"""Which noise levels a sampler visits. Every grid lists training timesteps, noisiest first."""

import numpy as np
import torch
from torch import Tensor

STOCK_SPACINGS = ("leading", "trailing", "linspace")
SPACINGS = (*STOCK_SPACINGS, "quadratic", "karras", "exponential", "auto")

_KARRAS_RHO = 7


def spaced_timesteps(spacing: str, count: int, sigma_bars: Tensor, offset: int = 0) -> Tensor:
    """Exactly `count` distinct timesteps, given σ̄ at every training timestep."""
    total = len(sigma_bars)
    steps = torch.arange(count, dtype=torch.float64)
    if count == 1:
        return torch.tensor([total - 1])
    if spacing == "auto":
        return _tuned_timesteps(count, sigma_bars)
    if spacing == "leading":
        positions = steps.flip(0) * (total // count) + offset
    elif spacing == "trailing":
        positions = (total - steps * (total / count)).round() - 1
    elif spacing == "linspace":
        positions = (steps * ((total - 1) / (count - 1))).flip(0)
    elif spacing == "quadratic":
        positions = (steps.flip(0) ** 2 * (0.8 * total) / (count - 1) ** 2).floor()
    else:
        low, high = _finite_range(sigma_bars)
        wanted = _karras(count, high, low) if spacing == "karras" else high * (low / high) ** (steps / (count - 1))
        positions = timesteps_at(wanted, sigma_bars)
    return distinct(positions.round().long(), total)


def _tuned_timesteps(count: int, sigma_bars: Tensor) -> Tensor:
    """The ends move outward as calls are added. With few, one at either extreme is wasted: x̂₀ barely changes there."""
    scale = 5 / count
    top = 60 / scale**0.5
    # Where the schedule stops short of that top, x̂₀ is already changing at the first call. The grid
    # then reaches lower, and leans towards Karras's, whose first steps are shorter.
    reach = min(1, _finite_range(sigma_bars)[1] / top)
    bottom, power = 0.3 * scale**1.8 * reach**0.5, min(0.5, max(0.17, 0.42 * scale**0.6))
    return warped_timesteps(count, top, bottom, power, sigma_bars=sigma_bars, karras_share=1 - reach)


def warped_timesteps(
    count: int, top: float, bottom: float, power: float, *, sigma_bars: Tensor, karras_share: float = 0
) -> Tensor:
    """From σ̄ = `top` to `bottom`, as far as the schedule reaches, evenly spaced in this `power` of −log ᾱ."""
    low, high = _finite_range(sigma_bars)
    top = min(high, max(low, top))
    bottom = max(low, min(top / 8, bottom))
    first, last = np.log1p(np.square([top, bottom])) ** power
    wanted = (torch.linspace(first, last, count, dtype=torch.float64) ** (1 / power)).expm1().sqrt()
    wanted = wanted ** (1 - karras_share) * _karras(count, top, bottom) ** karras_share
    return distinct(timesteps_at(wanted, sigma_bars).round().long(), len(sigma_bars))


def _karras(count: int, top: float, bottom: float) -> Tensor:
    """Karras et al., arXiv 2206.00364, equation 5."""
    return (
        torch.linspace(top ** (1 / _KARRAS_RHO), bottom ** (1 / _KARRAS_RHO), count, dtype=torch.float64) ** _KARRAS_RHO
    )


def _finite_range(sigma_bars: Tensor) -> tuple[float, float]:
    finite = sigma_bars[sigma_bars.isfinite()]
    return float(finite[0]), float(finite[-1])


def distinct(timesteps: Tensor, total: int) -> Tensor:
    """Move repeated entries of a falling grid apart, staying inside [0, total)."""
    rank = torch.arange(len(timesteps))
    slack = (timesteps.flip(0) - rank).cummax(0).values.clamp(0, total - len(timesteps))
    return (slack + rank).flip(0)


def timesteps_at(wanted: Tensor, sigma_bars: Tensor) -> Tensor:
    """The fractional timesteps of these σ̄, interpolated in log σ̄."""
    known = sigma_bars[sigma_bars.isfinite()].log()
    return torch.tensor(np.interp(wanted.log().numpy(), known.numpy(), np.arange(len(known))))


def sigma_bars_at(timesteps: Tensor, sigma_bars: Tensor) -> Tensor:
    """The σ̄ of whole or fractional timesteps: the inverse of `timesteps_at`."""
    below, above = sigma_bars[timesteps.floor().long()], sigma_bars[timesteps.ceil().long()]
    share = timesteps.double().frac()
    return below ** (1 - share) * above**share
