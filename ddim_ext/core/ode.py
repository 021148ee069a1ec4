"""The probability-flow ODE as a plan, towards the data or towards the noise."""

from typing import Any

import torch
from torch import Tensor

from ddim_ext.core import solvers
from ddim_ext.core.clipping import Clipping, clamped
from ddim_ext.core.families.base import Family, Tuning
from ddim_ext.core.plans import History, Plan, Step
from ddim_ext.core.process import Level
from ddim_ext.core.tensors import Table, combine

_LONGEST_EXTRAPOLATION = 10  # as a ratio of σ̄


def with_newest(estimate: Tensor, history: History, width: int) -> tuple[History, History]:
    """The estimates that an update of this `width` weighs, and those of them that the next one needs."""
    estimates = (estimate, *history)
    return estimates, estimates[: width - 1]


class _LinearPlan(Plan):
    """Runs a table from `ddim_ext.core.solvers`."""

    def _use(self, table: Tensor) -> None:
        self._variance_preserving = table
        into, back = self.rescalings
        scaled = table * back[:, None]
        scaled[..., 0] *= into
        self._rows_by_depth = [Table(rows) for rows in scaled]

    def variance_preserving_rows(self) -> list[Tensor]:
        """For each call of a whole run, the weights on the state and on the estimates so far, newest first."""
        table = self._variance_preserving
        return [table[min(call, len(table) - 1), call, : call + 2] for call in range(len(self))]

    def _combine(self, index: Any, now: Step, estimate: Tensor) -> tuple[Tensor, History]:
        estimates, history = with_newest(estimate, now.history, len(self._rows_by_depth))
        weights = self._rows_by_depth[len(now.history)].row(index, now.state)
        return combine(weights, (now.state, *estimates)), history


class ODEPlan(_LinearPlan):
    """Euler's method is order 1, and a multistep solver 2 or 3. `heun` calls every level but the first twice."""

    def __init__(
        self, family: Family, grid: Tensor, clipping: Clipping, from_noise: bool, tuning: Tuning, order: int, heun: bool
    ) -> None:
        super().__init__(family, grid, clipping, from_noise, grid.repeat_interleave(2)[1:] if heun else None)
        levels, (clean, origin) = self.sigma_bars, self.sigma_bars.new_tensor([0, self.origin])
        if heun:
            self._use(solvers.heun_table(levels[::2], clean))
        elif order == 3 and len(grid) < tuning.full_order_steps:
            share = (len(grid) / tuning.full_order_steps) ** 2
            self._use(solvers.damped_table(levels, clean, origin, tuning.knee, share))
        else:
            self._use(solvers.multistep_table(levels, clean, order, order + 1 if order > 1 else 0, origin, tuning.knee))

    def _update(self, index: Any, now: Step, variance_output: Tensor | None, noise: Tensor | None) -> Step:
        state, history = self._combine(index, now, now.clean)
        if now.bound is not None:  # the last step extrapolates, and may leave the range that every estimate kept
            is_last = index == len(self) - 1
            if isinstance(is_last, Tensor):
                state = clamped(state, now.bound).where(is_last.view(-1, *[1] * (state.ndim - 1)), state)
            elif is_last:
                state = clamped(state, now.bound)
        return Step(state, now.clean, history, now.bound)


class InversePlan(_LinearPlan):
    """Climbs the grid of a deterministic plan, with one call at each level, to the unit noise that it starts from.

    Args:
        lowest: the σ̄ that the forward plan ends on.
        is_euler: whether that plan takes DDIM's steps.
    """

    def __init__(self, forward: Plan, clipping: Clipping, lowest: float, is_euler: bool) -> None:
        super().__init__(forward.family, forward.grid.flip(0), clipping)
        self.origin, self.noise_scale, self._top, self._top_scale = lowest, 1.0, forward.origin, forward.noise_scale
        # An Euler step is undone by an implicit Euler step: a corrector on one estimate.
        orders = (2, 1) if is_euler else (3, 4)
        origin, target = 1 / self.sigma_bars.new_tensor([lowest, forward.origin])
        mirrored = 1 / self.sigma_bars
        if target < mirrored[-1] / _LONGEST_EXTRAPOLATION:
            # The forward plan bridged this gap with one Euler step, and a polynomial would not survive it.
            table, bridge = (
                solvers.multistep_table(mirrored, mirrored[-1], *orders, origin),
                solvers.euler_rows(mirrored[-1], target),
            )
            table[:, -1] *= bridge[0]
            table[:, -1, 1] += bridge[1]
        else:
            table = solvers.multistep_table(mirrored, target, *orders, origin)
        self._use(table)
        alpha, sigma = Level.variance_preserving(self.sigma_bars)
        self._noise_weights = Table(torch.stack([1 / self.family.level(self.sigma_bars).sigma, -alpha / sigma], dim=1))

    @property
    def rescalings(self) -> tuple[Tensor, Tensor]:
        into, back = super().rescalings
        back[-1] = self.family.level(back.new_tensor(self._top)).norm / self._top_scale
        return into, back

    def _update(self, index: Any, now: Step, variance_output: Tensor | None, noise: Tensor | None) -> Step:
        noise_estimate = combine(self._noise_weights.row(index, now.state), (now.state, now.clean))
        state, history = self._combine(index, now, noise_estimate)
        return Step(state, now.clean, history, now.bound)
