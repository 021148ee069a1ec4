"""DDIM for any η, and its σ̂ variant."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import process
from ddim_ext.core.ddim import DDIMPlan
from ddim_ext.core.families import Family
from ddim_ext.core.families.ddpm import DDPM
from ddim_ext.core.ode import InversePlan
from ddim_ext.core.plans import Plan
from ddim_ext.core.tensors import is_free_to_read, per_sample
from ddim_ext.schedulers.base import BaseScheduler, Timestep, host_value
from ddim_ext.schedulers.runs import Choice


class GeneralizedDDIMScheduler(BaseScheduler):
    """The samplers of Song et al. (arXiv 2010.02502), from deterministic DDIM to DDPM, for a model of any family.

    Args:
        eta: 0 (the default) is deterministic and 1 is ancestral. It lives in the config, so it also
            holds in pipelines that pass none, or pass 0 unasked.
        sigma_hat: DDPM with its larger variance. It implies `eta=1`.
        timestep_spacing: `auto`, `karras`, `exponential`, or one of stock's. By default `trailing`
            for a DDPM model, and a flow or EDM model's own stock grid.
        set_alpha_to_one: whether the last step lands on the clean image, or on the lowest level.
        distilled_steps: for a student, the step count that it was trained for.
        **options: the model and the clipping, as in `ConfiguredScheduler`.
    """

    # `model_index.json` records this, so it must outlast any move of the file.
    __module__ = "ddim_ext"
    _follows_checkpoints_clipping = True

    def __init__(
        self,
        *,
        eta: float | None = None,
        sigma_hat: bool = False,
        timestep_spacing: str | None = None,
        set_alpha_to_one: bool = True,
        distilled_steps: int | None = None,
        **options: Any,
    ) -> None:
        checks.flag("sigma_hat", sigma_hat)
        sampler_options = {
            "eta": float(sigma_hat) if eta is None else eta,
            "sigma_hat": sigma_hat,
            "timestep_spacing": timestep_spacing,
            "set_alpha_to_one": set_alpha_to_one,
            "distilled_steps": distilled_steps,
        }
        super().__init__(sampler_options, **options)

    def _default_spacing(self, family: Family, options: Mapping[str, Any]) -> str:
        # With nothing to clip it, the error of an ε network at the top of a cosine schedule ends as static.
        is_held = options["clip_sample"] or options["thresholding"] or options["distilled_steps"]
        return (
            "auto" if isinstance(family, DDPM) and family.has_untrained_top and not is_held else family.default_spacing
        )

    def _check_options(self, family: Family) -> None:
        super()._check_options(family)
        checks.flag("set_alpha_to_one", self.config.set_alpha_to_one)
        self._check_eta(self.config.eta)
        if self.config.distilled_steps is not None:
            checks.whole_number("distilled_steps", self.config.distilled_steps, 1)

    def _check_eta(self, eta: float) -> None:
        checks.number("eta", eta, 0, 1)
        if self.config.sigma_hat and eta != 1:
            raise ValueError(f"sigma_hat=True is a variant of eta=1; got eta={eta}")

    @property
    def distilled_steps(self) -> int | None:
        return self.config.distilled_steps

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Flow pipelines call this. Each step finds its own place, so there is nothing to set."""

    def _lowest(self, family: Family) -> float:
        return 0.0 if self.config.set_alpha_to_one else family.sigma_bar_range[0]

    def _ddim_plan(self, family: Family, grid: Tensor, eta: float, starts: Tensor | None = None) -> DDIMPlan:
        return DDIMPlan(family, grid, self._clipping(), eta, self.config.sigma_hat, self._lowest(family), starts)

    def _build_plan(self, family: Family, grid: Tensor, from_noise: bool) -> Plan:
        if isinstance(family, DDPM) and grid.is_floating_point():
            raise ValueError("timesteps must be whole numbers; ProbabilityFlowScheduler takes fractional ones")
        return self._ddim_plan(family, grid, self.config.eta)

    def _plan_to_step(self, plan: Plan, eta: float = 0) -> Plan:
        """As in stock, a DDPM model may step from any training timestep, on the grid or not."""
        starts = self._training_grid(plan.family) if isinstance(plan.family, DDPM) else None
        return self._ddim_plan(plan.family, plan.grid, eta or self.config.eta, starts)

    def _first_choice(self, family: Family) -> Choice:
        return super()._first_choice(family)._replace(plan=self._build_plan(family, self._training_grid(family), False))

    def make_inverse_plan(self, forward: Plan, clips: bool = False) -> Plan:
        if self.config.eta:
            raise ValueError(f"inversion needs a deterministic sampler, such as eta=0; got eta={self.config.eta}")
        lowest = self._lowest(forward.family)
        return self._cached((forward, "inverse"), lambda: InversePlan(forward, forward.clipping, lowest, is_euler=True))

    def _index_of(self, plan: Plan, timestep: Timestep, sample: Tensor) -> int | Tensor:
        value = host_value(timestep)
        if value is None and is_free_to_read(given := torch.as_tensor(timestep)):
            for each in given.flatten().tolist():
                self._index_of(plan, each, sample)
        index = plan.index_of(torch.as_tensor(timestep) if value is None else value, sample)
        if index is None:
            is_discrete = isinstance(plan.family, DDPM)
            known = (
                f"a whole number from 0 to {len(self) - 1}" if is_discrete else "on the grid that set_timesteps chose"
            )
            raise ValueError(f"timestep must be {known}; got {value}")
        return index

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Move to the next grid entry, from one timestep or from one for each sample.

        A non-zero `eta` overrides the configured one. ε̂ always follows the clipped x̂₀, so
        `use_clipped_model_output` has no effect.
        """
        self._follow_edits()
        plan = self._run.choice.plan
        assert plan is not None
        if eta and eta != self.config.eta:
            self._check_eta(eta)
            plan = self._cached((plan, eta), partial(self._plan_to_step, plan, eta))
        if plan.is_stochastic and variance_noise is None:
            variance_noise = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
        step = self._take_step(plan, self._index_of(plan, timestep, sample), model_output, sample, None, variance_noise)
        return self._output(step, sample.dtype, return_dict)

    def posterior(
        self,
        original_samples: Tensor,
        sample: Tensor,
        timestep: Timestep,
        prev_timestep: Timestep | None = None,
        eta: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and variance of q(x_s | x_t, x₀). The variance broadcasts over the batch.

        `prev_timestep` is s, by default the next grid entry. For a DDPM model, −1 is the clean image.
        """
        eta = self.config.eta if eta is None else eta
        checks.number("eta", eta, 0, 1)
        timestep = torch.as_tensor(timestep).cpu()
        start, plan = self.level_at(timestep), self._run.choice.plan
        assert isinstance(plan, DDIMPlan)
        if prev_timestep is None:
            end = plan.family.level(plan.landings[self._index_of(plan, timestep, plan.landings)])
        else:
            end = self.level_at(torch.as_tensor(prev_timestep).cpu())
        if (end.sigma > start.sigma).any():
            raise ValueError("prev_timestep must not be above timestep")
        noisy_weight, clean_weight, std = (per_sample(each, sample) for each in process.posterior(start, end, eta))
        return noisy_weight * sample + clean_weight * original_samples, std**2
