"""A deterministic scheduler run backwards: from an image to the noise that makes it."""

from typing import Any

import torch
from torch import Tensor

from ddim_ext.core import grids, solvers
from ddim_ext.schedulers.base import Row, Table, combine, remembering
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.multistep import MultistepScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler


class InverseScheduler(MultistepScheduler):
    """Climbs the grid of `forward`, with its options and one network call at each level."""

    def __init__(self, forward: Any) -> None:
        is_ddim = isinstance(forward, GeneralizedDDIMScheduler)
        if not (isinstance(forward, ProbabilityFlowScheduler) or (is_ddim and forward.config.eta == 0)):
            raise ValueError(
                "inversion needs a ProbabilityFlowScheduler, or a GeneralizedDDIMScheduler with eta=0; "
                f"the pipeline has a {type(forward).__name__}" + (f" with eta={forward.config.eta}" if is_ddim else "")
            )
        undone = {
            "timestep_spacing": forward.config.timestep_spacing,
            "solver": "euler" if is_ddim else forward.config.solver,
            "lands_clean": not is_ddim or forward.config.set_alpha_to_one,
        }
        super().__init__(undone, **forward.model_options)

    @remembering
    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        grid = self._choose_grid(num_inference_steps, None).flip(0)
        mirrored = 1 / grids.sigma_bars_at(grid, self.sigma_bars)
        origin = torch.tensor(torch.inf, dtype=torch.float64) if self.config.lands_clean else 1 / self.sigma_bars[0]
        from_top = self.config.solver == "multistep" and self.config.timestep_spacing == "auto"
        target = 1 / self.sigma_bars[-1] if from_top else mirrored[-1]
        # An Euler step is undone by an implicit Euler step: a corrector on one estimate.
        orders = (2, 1) if self.config.solver == "euler" else (3, 4)
        self._use_table(grid, solvers.multistep_table(mirrored, target, *orders, origin), device)
        assert self._table is not None
        alpha, sigma = self.level_at(self._labels(grid))
        noise_weights = torch.stack([1 / sigma, -alpha / sigma], dim=-1).expand(len(self._table.values), -1, -1)
        self._table = Table(torch.cat([self._table.values, noise_weights], dim=-1))

    def _advance(self, row: Row, state: Tensor, clean: Tensor) -> Tensor:
        return super()._advance(row[:-2], state, combine(row[-2:], (state, clean)))
