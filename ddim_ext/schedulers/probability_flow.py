"""The probability-flow ODE in its variance-exploding form."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import grids, solvers
from ddim_ext.schedulers.base import remembering
from ddim_ext.schedulers.multistep import MultistepScheduler

SOLVERS = ("multistep", "heun", "euler")


class ProbabilityFlowScheduler(MultistepScheduler):
    """Solves dx̄ = ε dσ̄, where x̄ = x / α and σ̄ = σ / α.

    Args:
        solver: `multistep` and `euler` (DDIM at η = 0) make N calls for N steps; `heun` makes 2N − 1.
        solver_order: 2 or 3, for `multistep`. Each call also corrects the step before it.
        timestep_spacing: `auto` (chosen from the noise schedule and N), `karras`, `exponential`,
            `trailing`, `leading`, `linspace` or `quadratic`.
        **options: the noise schedule, prediction type and clipping, as in `BaseScheduler`.
    """

    # `model_index.json` records this, so it must outlast any move of the file.
    __module__ = "ddim_ext"

    def __init__(
        self, *, solver: str = "multistep", solver_order: int = 3, timestep_spacing: str = "auto", **options: Any
    ) -> None:
        checks.one_of("solver", solver, SOLVERS)
        checks.whole_number("solver_order", solver_order, 2, 3)
        super().__init__(
            {"solver": solver, "solver_order": solver_order, "timestep_spacing": timestep_spacing}, **options
        )
        self.order = 2 if solver == "heun" else 1

    @classmethod
    def default_for(cls, config: Mapping[str, Any]) -> "ProbabilityFlowScheduler":
        """The default solver for the model that `config` describes, whatever options it holds."""
        return cls(**cls.from_config(config).model_options | {"clip_sample": False})

    @remembering
    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[float] | Tensor | None = None,
        sigmas: Sequence[float] | Tensor | None = None,
    ) -> None:
        """Choose the grid: `num_inference_steps` entries, or exactly the falling `timesteps` or `sigmas` (σ̄) given.

        The last step always lands on the clean image, so a final 0 in `sigmas` is optional.
        """
        if sigmas is not None:
            if timesteps is not None:
                raise ValueError("give timesteps or sigmas, not both")
            timesteps = self._timesteps_of(sigmas)
        grid = self._choose_grid(num_inference_steps, timesteps)
        self.num_inference_steps = len(grid)
        self.grid = grid
        sigma_bars, clean = grids.sigma_bars_at(grid, self.sigma_bars), torch.zeros((), dtype=torch.float64)
        if self.config.solver == "heun":
            grid, table = grid.repeat_interleave(2)[1:], solvers.heun_table(sigma_bars, clean)
        elif self.config.solver == "euler":
            table = solvers.multistep_table(sigma_bars, clean, predictor=1, corrector=0)
        else:
            # The tuned grid's first call is below the top level, but the noise still belongs to the top.
            tuned = timesteps is None and self.config.timestep_spacing == "auto"
            order = self.config.solver_order
            table = solvers.multistep_table(sigma_bars, clean, order, order + 1, self.sigma_bars[-1] if tuned else None)
        self._use_table(grid, table, device)

    def _timesteps_of(self, sigmas: Sequence[float] | Tensor) -> Tensor:
        wanted = torch.as_tensor(sigmas, dtype=torch.float64, device="cpu").flatten()
        if len(wanted) > 1 and wanted[-1] == 0:
            wanted = wanted[:-1]
        low, high = self.sigma_bars[self.sigma_bars.isfinite()][[0, -1]]
        # The margin admits published grids, whose ends are rounded.
        if (
            not len(wanted)
            or not ((wanted >= 0.98 * low) & (wanted <= 1.02 * high)).all()
            or (wanted.diff() >= 0).any()
        ):
            raise ValueError(f"sigmas must fall strictly, between {high:.5g} and {low:.5g}; got {wanted.tolist()}")
        timesteps = grids.timesteps_at(wanted, self.sigma_bars)
        # Learned time embeddings take whole timesteps only, so rounding error must not make them fractional.
        return timesteps.round().where((timesteps - timesteps.round()).abs() < 1e-3, timesteps)
