"""diffusers' scheduler contract, as a thin adapter over a plan."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import grids, process
from ddim_ext.core.denoiser import Call, estimate_from
from ddim_ext.core.families import Family
from ddim_ext.core.plans import Plan, Step
from ddim_ext.core.process import Level
from ddim_ext.core.tensors import is_free_to_read, per_sample, working_dtype
from ddim_ext.schedulers.configured import ConfiguredScheduler
from ddim_ext.schedulers.runs import Choice, Run, RunPerThread, chosen

type Timestep = int | float | Tensor
type Levels = Sequence[float] | Tensor

_KEPT_PLANS = 32


@dataclass
class StepOutput(BaseOutput):
    """The next sample, and the estimate of x₀ that led to it. It also unpacks as those two."""

    prev_sample: Tensor
    pred_original_sample: Tensor | None = None

    def __post_init__(self) -> None:
        # What the base class arrives at by inspection, in a tenth of a step's time.
        OrderedDict.__setitem__(self, "prev_sample", self.prev_sample)
        if self.pred_original_sample is not None:
            OrderedDict.__setitem__(self, "pred_original_sample", self.pred_original_sample)

    def __iter__(self) -> Any:
        # MONAI's inferers write `image, _ = step(...)`, which would otherwise give the two names.
        return iter([self[key] for key in self.keys()])


def host_value(timestep: Timestep) -> float | None:
    """The timestep as a number, where reading it costs no device wait and breaks no graph."""
    if not isinstance(timestep, Tensor):
        return None if torch.compiler.is_compiling() else timestep
    return timestep.item() if timestep.numel() == 1 and is_free_to_read(timestep) else None


class BaseScheduler(RunPerThread, ConfiguredScheduler):
    """Samples go in and come out as the model's own stock scheduler has them.

    For DDPM and score models that is variance-preserving, because most of their pipelines never call
    `scale_model_input`.
    """

    order = 1
    timesteps = chosen("timesteps")
    sigmas = chosen("sigmas")
    init_noise_sigma = chosen("init_noise_sigma")
    num_inference_steps = chosen("num_inference_steps")

    @property
    def distilled_steps(self) -> int | None:
        """For a student, which follows no ODE, the step count that it was trained for."""
        return None

    @property
    def default_steps(self) -> int | None:
        """The step count that this scheduler was made for, if there is one."""
        return self.distilled_steps

    def _check_options(self, family: Family) -> None:
        super()._check_options(family)
        if "timestep_spacing" in self._option_names:
            checks.one_of("timestep_spacing", self.config.timestep_spacing, grids.spacings_of(family))

    def _apply_options(self, family: Family) -> None:
        super()._apply_options(family)
        self._plans: dict[Hashable, Any] = {}
        self._scales_input = isinstance(family.input_scale(family.level(torch.ones(()))), Tensor)
        run = self._run if hasattr(self, "_latest_run") else None
        old = run.choice.plan if run and run.choice.num_inference_steps else None
        if run and old and old.grid[0] <= family.grid_range[1]:
            # An edit holds from the next step on, and the grid stays.
            plan = self._plan_to_step(self._build_plan(family, old.grid, old.from_noise))
            self._keep(run._replace(choice=run.choice._replace(plan=plan)))
        else:
            self._keep(Run(self._first_choice(family)))

    def _first_choice(self, family: Family) -> Choice:
        """Before `set_timesteps`, the levels of training."""
        grid = self._training_grid(family)
        timesteps = family.model_timesteps(grid)
        timesteps = timesteps.float() if timesteps.is_floating_point() else timesteps
        sigmas = family.sigmas(family.sigma_bars_of(grid)).float()
        return Choice(None, timesteps, sigmas, family.noise_scale(family.noise_sigma_bar))

    @staticmethod
    def _training_grid(family: Family) -> Tensor:
        spacing = "trailing" if "trailing" in family.spacings else family.default_spacing
        return grids.spaced_grid(family, spacing, family.num_train_timesteps)

    # Plans

    def make_plan(
        self,
        num_inference_steps: int | None = None,
        timesteps: Levels | None = None,
        sigmas: Levels | None = None,
        mu: float | None = None,
    ) -> Plan:
        """The plan that `set_timesteps` would choose, for `ddim_ext.core.plans.sample`. It changes nothing here."""
        family, count = self.family, num_inference_steps
        if timesteps is not None and sigmas is not None:
            raise ValueError("give timesteps or sigmas, not both")
        if count is not None or (timesteps is None and sigmas is None):
            checks.whole_number("num_inference_steps", count, 1, family.max_steps)
        times, levels = (None if each is None else _floats(each) for each in (timesteps, sigmas))
        request = count, times, levels, None if mu is None else float(mu)
        return self._cached(request, lambda: self._choose_plan(family, *request))

    def derived(self, build: Callable[[Any], Any]) -> Any:
        """`build(config)`, kept until the config is edited."""
        self._follow_edits()
        return self._cached(build, lambda: build(self.config))

    def _cached(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """Pipelines ask for the same grid before every batch, and working it out can take longer than a GPU's run."""
        plans = self._plans
        if (found := plans.get(key)) is None:
            if len(plans) >= _KEPT_PLANS:
                plans.clear()
            with torch.inference_mode(False):
                found = plans[key] = build()
        return found

    def _choose_plan(self, family: Family, count: Any, timesteps: Any, sigmas: Any, mu: float | None) -> Plan:
        if timesteps is None and sigmas is None:
            return self._spaced_plan(family.with_mu(mu), count)
        family = family if sigmas is None else family.with_mu(mu)
        return self._build_plan(family, self._given_grid(family, count, timesteps, sigmas), from_noise=False)

    @staticmethod
    def _given_grid(family: Family, count: int | None, timesteps: Any, sigmas: Any) -> Tensor:
        if sigmas is None:
            checks.falling("timesteps", timesteps, *family.grid_range)
            grid = torch.tensor(timesteps, dtype=torch.float64).clamp(*family.grid_range)
        else:
            grid = family.grid_of_sigmas(sigmas[:-1] if len(sigmas) > 1 and sigmas[-1] == 0 else sigmas)
        if count not in (None, len(grid)):
            raise ValueError(f"num_inference_steps is {count}, but the grid given has {len(grid)} entries")
        if (grid.diff() >= 0).any():
            raise ValueError(f"two of these levels are the same to the model: {sigmas or timesteps}")
        return grid if grid.frac().any() else family.rounded(grid)

    def _spaced_plan(self, family: Family, count: int) -> Plan:
        if self.config.timestep_spacing != "auto":
            return self._build_plan(family, grids.spaced_grid(family, self.config.timestep_spacing, count), False)
        # A plan that cannot carry scaled noise down to a lower first call must begin at the top.
        begins_at_top = not self._bridges_from_noise and family.noise_scale(family.noise_sigma_bar) != 1
        top = family.noise_sigma_bar if begins_at_top else None
        grid = grids.tuned_grid(family, family.tuning(self.config.bounded_data), count, top=top)
        return self._build_plan(family, grid, self._bridges_from_noise)

    @property
    def _bridges_from_noise(self) -> bool:
        return False

    def _build_plan(self, family: Family, grid: Tensor, from_noise: bool) -> Plan:
        raise NotImplementedError

    def _plan_to_step(self, plan: Plan) -> Plan:
        return plan

    def sigma_bar_of_strength(self, strength: float, mu: float | None = None) -> float:
        """The level that lies this share of the way up the training schedule, as in diffusers."""
        family = self.family.with_mu(mu)
        return float(family.sigma_bars_of(self._levels_below(family, strength)[:1]))

    def _levels_below(self, family: Family, strength: float) -> Tensor:
        levels = self.make_plan(self.distilled_steps).grid if self.distilled_steps else self._training_grid(family)
        return levels[-max(1, round(strength * len(levels))) :]

    def make_plan_below(self, num_inference_steps: int, strength: float, mu: float | None = None) -> Plan:
        """A plan that spends all its steps below the level of `strength`, as far as the schedule has room for them."""
        if strength == 1:
            return self.make_plan(num_inference_steps, mu=mu)
        family = self.family.with_mu(mu)

        def build() -> Plan:
            levels, tuning = self._levels_below(family, strength), family.tuning(self.config.bounded_data)
            count = min(num_inference_steps, len(levels))
            if self.config.timestep_spacing != "auto":
                return self._build_plan(family, levels[torch.arange(count) * len(levels) // count], False)
            top = self.sigma_bar_of_strength(strength, mu)
            # With the layout given, more of the error is in fine detail, so the last call is lower.
            tuning = tuning._replace(bottom=0.6 * tuning.bottom)
            return self._build_plan(family, grids.tuned_grid(family, tuning, count, top=top), False)

        return self._cached(("below", num_inference_steps, strength, mu), build)

    def make_inverse_plan(self, forward: Plan, clips: bool = False) -> Plan:
        """The plan from a clean sample to the start that `forward` turns back into it."""
        raise ValueError(f"a {type(self).__name__} cannot be inverted; use ProbabilityFlowScheduler, or DDIM at eta=0")

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Levels | None = None,
        sigmas: Levels | None = None,
        mu: float | None = None,
    ) -> None:
        """Choose the grid: `num_inference_steps` entries, or exactly the falling `timesteps` or `sigmas` given.

        `sigmas` are σ̄, or for a flow model the values of s before its shift. A final 0 is optional.
        `mu` is the shift of a flow model with `use_dynamic_shifting`.
        """
        plan = self.make_plan(num_inference_steps, timesteps, sigmas, mu)
        stepped, levels = self._cached((plan, "contract"), lambda: (self._plan_to_step(plan), self._sigmas_of(plan)))
        is_tuned = timesteps is None and sigmas is None and getattr(self.config, "timestep_spacing", None) == "auto"
        shown = plan.timesteps.to(device, copy=True), levels.clone()  # which their user may edit
        self._start(Choice(stepped, *shown, plan.noise_scale, len(plan.grid), mu, is_tuned))

    @staticmethod
    def _sigmas_of(plan: Plan) -> Tensor:
        return plan.family.sigmas(torch.cat([plan.sigma_bars, plan.sigma_bars.new_zeros(1)])).float()

    @staticmethod
    def _take_step(
        plan: Plan, index: int | Tensor, output: Tensor, sample: Tensor, last: Step | None, noise: Tensor | None = None
    ) -> Step:
        state = sample.float() if sample.dtype.itemsize < 4 else sample
        return plan.advance(index, state, estimate_from(output, state, plan.call(index, state)), last, noise)

    @staticmethod
    def _output(step: Step, dtype: torch.dtype, return_dict: bool) -> Any:
        state, clean = (step.state, step.clean) if step.state.dtype == dtype else (each.to(dtype) for each in step[:2])
        return StepOutput(state, clean) if return_dict else (state, clean)

    # The forward process

    def level_at(self, timesteps: Timestep) -> Level:
        """α and σ at the timesteps that the network is told. For DDPM models, timestep −1 is the clean image."""
        family = self.family
        return family.level(family.sigma_bar_at(self._precise(timesteps)))

    def _precise(self, timesteps: Timestep) -> Tensor:
        given = timesteps if isinstance(timesteps, Tensor) else torch.tensor(timesteps, dtype=torch.float64)
        if is_free_to_read(given):
            self._family.check_timesteps(given)
        return given.float() if given.is_mps else given.double()

    def scale_model_input(self, sample: Tensor, timestep: Timestep | None = None) -> Tensor:
        if not self._scales_input:
            return sample
        if timestep is None:
            raise ValueError(f"the input of {self._family.name} models is scaled by its level; give the timestep")
        scale: Any = self.family.input_scale(self.level_at(timestep))
        if (plan := self._run.choice.plan) is not None and plan.first_shrink != 1:
            scale = scale.where((self._precise(timestep) - plan.first_timestep).abs() > 1e-6, scale * plan.first_shrink)
        return (sample * per_sample(scale, sample)).to(sample.dtype)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        """x = α x₀ + σ ε."""
        level = self.level_at(timesteps).cast_like(original_samples)
        return process.diffuse(original_samples, noise, level).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Timestep, noise: Tensor) -> Tensor:
        """`add_noise`, as flow pipelines call it."""
        return self.add_noise(sample, noise, timestep)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        """v = α ε − σ x₀, or for a flow model ε − x₀."""
        return self.family.velocity(sample, noise, self.level_at(timesteps).cast_like(sample)).to(sample.dtype)

    def estimate_clean(self, model_output: Tensor, timesteps: Timestep, sample: Tensor) -> Tensor:
        """The x̂₀ that a model output stands for, clipped as configured."""
        call = Call(
            *(per_sample(torch.as_tensor(each), sample) for each in self.family.call_at(self._precise(timesteps)))
        )
        clipping = self._clipping()
        return clipping(estimate_from(model_output, sample.to(working_dtype(sample)), call).clean, clipping.bound)

    # Stock DDIM has these two, and some pipelines and users' loops read them.

    @property
    def final_alpha_cumprod(self) -> Tensor:
        return torch.tensor(1.0) if getattr(self.config, "set_alpha_to_one", True) else self.alphas_cumprod[0]

    def _get_variance(self, timestep: Timestep, prev_timestep: Timestep) -> Tensor:
        """The variance of the step at η = 1. Any timestep below 0 stands for the end."""
        end = -1 if getattr(self.config, "set_alpha_to_one", True) else 0
        levels = self.level_at(timestep), self.level_at(torch.as_tensor(prev_timestep).clamp(min=end))
        return process.posterior(*levels, eta=1).std.square().float()


def _floats(levels: Levels) -> tuple[float, ...]:
    return tuple(torch.as_tensor(levels, dtype=torch.float64, device="cpu").flatten().tolist())
