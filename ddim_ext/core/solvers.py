"""ODE solvers as tables of coefficients on variance-preserving samples, worked out once in float64.

After network call k, a solver sets

    x ← row[0] · x + row[1] · x̂₀(k) + row[2] · x̂₀(k − 1) + …

A table has shape (depth, call, column). `table[d, k]` is the row for call k when d earlier
estimates exist, so a run may begin anywhere on the grid, as image-to-image pipelines do.

The ODE is unchanged when α swaps with σ and x̂₀ with ε̂. Inversion is therefore the same solver
on mirrored levels, and its rows weigh past ε̂.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_ext.core.process import Level, posterior

# x̂₀ is taken to be a polynomial in σ̄ below a knee, and in log σ̄ above it. A lower knee extrapolates
# further, which at the last call gives the finest detail.
LAST_KNEE = 0.7
_NODES, _WEIGHTS = (torch.tensor(values) for values in np.polynomial.legendre.leggauss(24))


def euler_rows(start: Tensor, end: Tensor) -> Tensor:
    """The deterministic DDIM step between these σ̄."""
    step = posterior(Level.variance_preserving(start), Level.variance_preserving(end), eta=0)
    moves = start != end
    return torch.stack([step.noisy_weight.where(moves, 1), step.clean_weight.where(moves, 0)], dim=-1)


def heun_table(sigma_bars: Tensor, target: Tensor) -> Tensor:
    """Heun's method in σ̄ (Karras et al., arXiv 2206.00364): every level but the first is called twice."""
    start, end = sigma_bars[:-1], sigma_bars[1:]
    gain = (Level.variance_preserving(end).alpha * (start / end - 1) / 2).nan_to_num(posinf=0)
    rows = torch.zeros(2 * len(sigma_bars) - 1, 3, dtype=torch.float64)
    rows[0::2, :2] = euler_rows(sigma_bars, torch.cat([end, target[None]]))
    rows[1::2] = torch.stack([torch.ones_like(gain), gain, -gain], dim=-1)
    return rows.expand(2, -1, -1)


def multistep_table(
    sigma_bars: Tensor, target: Tensor, predictor: int, corrector: int, origin: Tensor, knee: float = LAST_KNEE
) -> Tensor:
    """An Adams predictor–corrector on x̂₀ that spends one call a step.

    Each call first corrects the step that led to it, then predicts the next. `predictor` and
    `corrector` count the estimates that each interpolates; a corrector of 0 is none. The first
    input is a state of the level `origin`. If that is above the grid, the first call bridges the gap.
    """
    count, width = len(sigma_bars), max(predictor + bool(corrector), corrector)
    ends = torch.cat([sigma_bars[1:], target[None]])
    starts = torch.cat([origin[None], sigma_bars[:-1]])
    lags = torch.arange(width)
    calls = torch.arange(count)[:, None] - lags
    history = sigma_bars[calls.clamp(min=0)]
    known = (calls >= 0) & (history.isfinite() | (lags == 0))
    carry = euler_rows(sigma_bars, ends)[:, :1]
    knees = torch.full_like(sigma_bars, knee)
    knees[-1] = LAST_KNEE

    table = []
    for depth in range(width):
        usable = known & (lags <= depth)
        weights = _step_weights(sigma_bars, ends, history, usable & (lags < predictor), knees)
        if corrector and depth:
            # The state holds the last prediction: take that out and put the correction in.
            older = usable[:, 1:] & (lags[1:] <= predictor) | (lags[1:] == 1)
            change = _step_weights(starts, sigma_bars, history, usable & (lags < corrector), knees)
            change[:, 1:] -= _step_weights(starts, sigma_bars, history[:, 1:], older, knees.roll(1))
            weights[1:] += carry[1:] * change[1:]
        rows = torch.cat([carry, weights], dim=1)
        bridge = carry[0] * euler_rows(starts[0], sigma_bars[0])
        rows[0, 0], rows[0, 1] = bridge[0], rows[0, 1] + bridge[1]
        table.append(rows)
    return torch.stack(table)


def damped_table(sigma_bars: Tensor, target: Tensor, origin: Tensor, knee: float, third_order_share: float) -> Tensor:
    """A blend of the third-order solver and the second-order one."""
    third, second = (multistep_table(sigma_bars, target, order, order + 1, origin, knee) for order in (3, 2))
    return F.pad(torch.cat([second, second[-1:]]), (0, 1)).lerp(third, third_order_share)


def _step_weights(start: Tensor, end: Tensor, history: Tensor, usable: Tensor, knees: Tensor) -> Tensor:
    """Weights on the estimates made at the `history` levels, for each step from `start` to `end`.

    The exact step is DDIM's, with x̂₀ replaced by its mean over the step under the density 1 / σ̄².
    That mean is taken of the polynomial through the usable estimates.
    """
    share = (_NODES + 1) / 2
    points = start[:, None] ** (1 - share) * end[:, None] ** share
    density = (_WEIGHTS / points / (_WEIGHTS / points).sum(1, keepdim=True)).nan_to_num(1 / len(share))
    at, knots = (points / knees[:, None]).asinh(), (history / knees[:, None]).asinh()

    width = history.shape[1]
    factors = (at[:, None, None] - knots[:, None, :, None]) / (knots[:, :, None] - knots[:, None])[..., None]
    included = usable[:, None] & ~torch.eye(width, dtype=torch.bool)
    lagrange = torch.where(included[..., None], factors, 1).prod(2)
    means = torch.where(usable, (lagrange * density[:, None]).sum(-1), 0)
    return means * euler_rows(start, end)[:, 1:]
