"""Which noise levels a sampler visits, noisiest first."""

import numpy as np
import torch
from torch import Tensor

from ddim_ext.core.families.base import Family, Tuning
from ddim_ext.core.process import karras_levels

COMMON_SPACINGS = ("karras", "exponential", "auto")


def spacings_of(family: Family) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*family.spacings, *COMMON_SPACINGS)))


def spaced_grid(family: Family, spacing: str, count: int) -> Tensor:
    """Exactly `count` distinct levels, by any spacing but `auto`."""
    low, high = family.sigma_bar_range
    if count == 1:
        grid = family.grid_at(torch.tensor([family.noise_sigma_bar], dtype=torch.float64))
    elif spacing in family.spacings:
        grid = family.stock_grid(spacing, count)
    elif spacing == "karras":
        grid = family.grid_at(karras_levels(count, high, low))
    else:
        grid = family.grid_at(high * (low / high) ** torch.linspace(0, 1, count, dtype=torch.float64))
    return family.rounded(grid)


def tuned_grid(family: Family, tuning: Tuning, count: int, *, first: int = 0, top: float | None = None) -> Tensor:
    """The `auto` grid of `count` calls, less its `first` ones, from its own top or from a given σ̄.

    The ends move outward as calls are added. With few, a call at either extreme is wasted: x̂₀ barely changes there.
    """
    if count == 1 and top is None and tuning.ceiling >= family.noise_sigma_bar:
        return spaced_grid(family, "karras", 1)
    scale = 5 / count
    own_top = tuning.top / scale**0.5
    # Where the schedule stops short of that top, x̂₀ is already changing at the first call. The grid
    # then reaches lower, and leans towards Karras's, whose first steps are shorter.
    reach = min(1, family.sigma_bar_range[1] / own_top)
    bottom, power = tuning.bottom * scale**1.8 * reach**0.5, min(0.5, max(0.17, 0.42 * scale**0.6))
    top = min(tuning.ceiling, own_top if top is None else top)
    return warped_grid(family, count - first, top, bottom, power, karras_share=1 - reach)


def warped_grid(family: Family, count: int, top: float, bottom: float, power: float, karras_share: float = 0) -> Tensor:
    """From σ̄ = `top` to `bottom`, as far as the schedule reaches, evenly spaced in this `power` of log(1 + σ̄²)."""
    low, high = family.sigma_bar_range
    top = min(high, max(1.01 * low, top))
    bottom = max(low, min(top / 8, bottom))
    first, last = np.log1p(np.square([top, bottom])) ** power
    wanted = (torch.linspace(first, last, count, dtype=torch.float64) ** (1 / power)).expm1().sqrt()
    wanted = wanted ** (1 - karras_share) * karras_levels(count, top, bottom) ** karras_share
    return family.rounded(family.grid_at(wanted))
