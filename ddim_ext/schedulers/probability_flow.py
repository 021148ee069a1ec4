"""The probability-flow ODE in its variance-exploding form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import grids
from ddim_ext.core.clipping import Clipping
from ddim_ext.core.families import Family
from ddim_ext.core.families.ddpm import DDPM
from ddim_ext.core.ode import InversePlan, ODEPlan
from ddim_ext.core.plans import Plan
from ddim_ext.schedulers.base import Timestep
from ddim_ext.schedulers.config import model_options
from ddim_ext.schedulers.multistep import MultistepScheduler

SOLVERS = ("multistep", "heun", "euler")


class ProbabilityFlowScheduler(MultistepScheduler):
    """Solves dx̄ = ε dσ̄, where x̄ = x / α and σ̄ = σ / α, for a model of any family.

    Args:
        solver: `multistep` and `euler` (DDIM at η = 0) make N calls for N steps; `heun` makes 2N − 1.
        solver_order: 2 or 3, for `multistep`. Each call also corrects the step before it.
        timestep_spacing: `auto` (chosen from the model and N), `karras`, `exponential`, or one of stock's.
            By default `auto`, but `euler` and `heun` keep a flow or EDM model's own stock grid.
        **options: the model and the clipping, as in `ConfiguredScheduler`.
    """

    # `model_index.json` records this, so it must outlast any move of the file.
    __module__ = "ddim_ext"

    def __init__(
        self, *, solver: str = "multistep", solver_order: int = 3, timestep_spacing: str | None = None, **options: Any
    ) -> None:
        sampler_options = {"solver": solver, "solver_order": solver_order, "timestep_spacing": timestep_spacing}
        super().__init__(sampler_options, **options)

    @classmethod
    def default_for(cls, config: Mapping[str, Any], **overrides: Any) -> ProbabilityFlowScheduler:
        """The default solver for the model that `config` describes, whatever sampler's options it holds."""
        return cls(**model_options(config)[1] | overrides)

    def _default_spacing(self, family: Family, options: Mapping[str, Any]) -> str:
        return "auto" if options["solver"] == "multistep" or isinstance(family, DDPM) else family.default_spacing

    def _check_options(self, family: Family) -> None:
        super()._check_options(family)
        checks.one_of("solver", self.config.solver, SOLVERS)
        checks.whole_number("solver_order", self.config.solver_order, 2, 3)

    @property
    def order(self) -> int:  # type: ignore[override]
        return 2 if self.config.solver == "heun" else 1

    @property
    def most_tuned_steps(self) -> int:
        """A longer `auto` grid would reach levels at which the network is not trusted."""
        return self.family.steps_below(self.family.tuning(self.config.bounded_data).ceiling)

    @property
    def _bridges_from_noise(self) -> bool:
        return self.config.solver == "multistep"

    def _build_plan(self, family: Family, grid: Tensor, from_noise: bool) -> Plan:
        config = self.config
        order = config.solver_order if config.solver == "multistep" else 1
        tuning, clipping = family.tuning(config.bounded_data), self._clipping(guards=True)
        return ODEPlan(family, grid, clipping, from_noise, tuning, order, heun=config.solver == "heun")

    def make_inverse_plan(self, forward: Plan, clips: bool = False) -> Plan:
        """`clips` says that the network is weak, so that the way back will clip its estimates."""
        is_euler = self.config.solver == "euler"
        clipping = Clipping(bound=forward.clipping.guard) if clips else self._clipping()
        return self._cached((forward, clipping), lambda: InversePlan(forward, clipping, 0, is_euler))

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        """x = α x₀ + σ ε. Straight after `set_begin_index`, this also begins an image-to-image run."""
        if not torch.compiler.is_compiling():
            timesteps = self._begin_from_a_picture(timesteps)
        return super().add_noise(original_samples, noise, timesteps)

    def _begin_from_a_picture(self, timesteps: Timestep) -> Timestep:
        """Move the rest of an `auto` grid, so that it begins where the stock grid would.

        Pipelines turn `strength` into a share of the steps, which means a noise level only on an even grid.
        Their slice of `timesteps` is a view, so it follows.
        """
        self._follow_edits()
        run, given = self._run, torch.as_tensor(timesteps)
        choice, begin = run.choice, run.begin
        if not (choice.is_tuned and choice.plan and isinstance(begin, int) and run.calls == 0) or given.is_meta:
            return timesteps
        asked = choice.plan.timesteps[begin].item() if choice.moved_timestep is None else choice.moved_timestep
        if (given != asked).any():
            return timesteps
        if choice.moved_timestep is None:
            family, count, first = self._family.with_mu(choice.mu), len(choice.plan.grid), begin // self.order
            stock = grids.spaced_grid(family, family.default_spacing, count)
            tuning = family.tuning(self.config.bounded_data)
            top = min(float(family.sigma_bars_of(stock)[first]), float(choice.plan.sigma_bars[0]))
            rest = grids.tuned_grid(family, tuning, count, first=first, top=top)
            plan = self._build_plan(family, torch.cat([stock[:first], rest]), from_noise=False)
            choice.timesteps.copy_(plan.timesteps)
            choice.sigmas.copy_(self._sigmas_of(plan))
            self._keep(run._replace(choice=choice._replace(plan=plan, moved_timestep=asked)))
        return choice.timesteps[begin]
