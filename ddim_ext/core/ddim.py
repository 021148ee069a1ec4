"""Generalized DDIM (Song et al., arXiv 2010.02502) as a plan, from deterministic to ancestral."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddim_ext.core import process
from ddim_ext.core.clipping import Clipping
from ddim_ext.core.families import Family
from ddim_ext.core.families.ddpm import LEARNED_VARIANCES
from ddim_ext.core.plans import Plan, Step
from ddim_ext.core.tensors import Table, combine


class _Row(NamedTuple):
    noisy_weight: Any
    clean_weight: Any
    std: Any
    # A learned variance lies between these two, and its deviation is multiplied by the third.
    small_variance: Any
    large_variance: Any
    learned_scale: Any


class DDIMPlan(Plan):
    """Each step lands on the next entry of `grid`, and the last on the σ̄ `lowest`.

    With `starts`, it holds a step from each of those in place of the grid's own, for callers that choose among them.
    """

    def __init__(
        self,
        family: Family,
        grid: Tensor,
        clipping: Clipping,
        eta: float = 0,
        sigma_hat: bool = False,
        lowest: float = 0,
        starts: Tensor | None = None,
    ) -> None:
        super().__init__(family, grid, clipping, calls=starts)
        rising = family.sigma_bars_of(grid).flip(0)
        entries_below = torch.searchsorted(grid.flip(0), grid if starts is None else starts)
        self.landings = landings = torch.cat([rising.new_tensor([lowest]), rising])[entries_below]
        self.is_stochastic = eta > 0
        variance_type = family.options.get("variance_type")
        self._learned_variance = variance_type if variance_type in LEARNED_VARIANCES and not sigma_hat else None

        start, end = family.level(self.sigma_bars), family.level(landings)
        step, large = process.posterior(start, end, eta), process.transition_std(start, end)
        adds_noise = (step.std > 0).double()
        std = large * adds_noise if sigma_hat else step.std
        small = process.posterior(start, end, 1).std
        columns = _Row(step.noisy_weight, step.clean_weight, std, small**2, large**2, eta * adds_noise)
        self._rows = Table(torch.stack(columns, dim=1))

    def _update(self, index: Any, now: Step, variance_output: Tensor | None, noise: Tensor | None) -> Step:
        row, terms = _Row(*self._rows.row(index, now.state)), [now.state, now.clean]
        std = row.std
        if self.is_stochastic:
            assert noise is not None
            terms.append(noise)
            if self._learned_variance and variance_output is not None:
                dtype = now.state.dtype
                limits = (torch.as_tensor(each, dtype=dtype) for each in (row.small_variance, row.large_variance))
                variance = process.learned_variance(self._learned_variance, variance_output.to(dtype), *limits)
                std = row.learned_scale * variance.sqrt()
        return Step(combine((row.noisy_weight, row.clean_weight, std), terms), now.clean, (), now.bound)
