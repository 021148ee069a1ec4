"""Image-to-image, inpainting and editing by inversion, for any network and codec."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext import checks
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core import process
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.families.ddpm import DDPM
from ddim_ext.core.inpainting import holding_known
from ddim_ext.core.plans import Plan, sample
from ddim_ext.models.codecs import Codec
from ddim_ext.models.sampling import Generators, StateCallback, following, step_noise_for
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.config import model_options
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.stock import accepted_by, run_scheduler

_IMAGE_TO_IMAGE_STRENGTH = 0.5


def strength_for(asked: float | None, starts_afresh: bool) -> float:
    """Inpainting and inversion go all the way by default."""
    strength = (1.0 if starts_afresh else _IMAGE_TO_IMAGE_STRENGTH) if asked is None else asked
    checks.number("strength", strength, 0, 1)
    return strength


def _ancestral(config: Any) -> GeneralizedDDIMScheduler:
    options = model_options(config)[1]
    return GeneralizedDDIMScheduler(
        eta=1, timestep_spacing="auto", clip_sample=bool(options["bounded_data"]), **options
    )


@dataclass
class Editor:
    """`solver` is the model's default one. It stands in for a calibration, which cannot start midway."""

    scheduler: Any
    solver: ProbabilityFlowScheduler
    codec: Codec
    steps: int
    generator: Generators = None
    mu: float | None = None
    after_step: StateCallback | None = None
    progress: Callable[[Any], Iterable[Any]] = iter
    needs_clipping: Callable[[Plan], bool] = lambda plan: False

    def pictures(self, images: Tensor, samples: Tensor, strength: float, mask: Tensor | None) -> Tensor:
        """The edited `samples` of `images`, decoded. What was not to be repainted is the original, to the last bit."""
        if strength == 0:
            return images
        return self.codec.decode(samples) if mask is None else self.codec.decode(samples).where(mask, images)

    def samples(
        self,
        network: NetworkCall,
        images: Tensor,
        strength: float,
        mask: Tensor | None,
        source: NetworkCall | None = None,
    ) -> Tensor:
        """`images` are on [0, 1]. `mask` is True where to repaint, and `source` is a network to invert under."""
        clean = self.codec.encode(images)
        if strength == 0 or (mask is not None and not mask.any()):
            return clean
        scheduler = self._scheduler_for(strength, mask is not None, source is not None)
        if not isinstance(scheduler, BaseScheduler):
            return self._with_stock_scheduler(network, clean, strength)
        plan = scheduler.make_plan_below(self.steps, strength, self.mu)
        if source is None:
            start = self._noised(clean, plan, scheduler, strength)
        else:
            inverse = scheduler.make_inverse_plan(plan, self.needs_clipping(plan))
            start = sample(denoiser_of(source), inverse, clean, progress=self.progress)
        denoiser = denoiser_of(network)
        if mask is not None:
            touched = F.max_pool2d(mask.float(), self.codec.reduction)
            denoiser = holding_known(denoiser, plan, clean, 1 - touched)
        after_step = following(plan, self.after_step)
        step_noise = step_noise_for(plan, clean, self.generator, clean.device)
        return sample(denoiser, plan, start, step_noise=step_noise, after_step=after_step, progress=self.progress)

    def _scheduler_for(self, strength: float, inpaints: bool, inverts: bool) -> Any:
        scheduler, is_ours = self.scheduler, isinstance(self.scheduler, BaseScheduler)
        if is_ours and scheduler.distilled_steps:
            if inpaints or inverts:
                raise ValueError("a distilled student has too few levels to inpaint or invert; use its teacher")
            return scheduler
        if inpaints and not inverts:
            # Fresh noise at each step lets the fill give way to its surroundings, which no deterministic sampler does.
            return self.solver.derived(_ancestral)
        if inverts and not is_ours:
            raise ValueError(f"a {type(scheduler).__name__} cannot be inverted; use ProbabilityFlowScheduler")
        return self.solver if isinstance(scheduler, CalibratedScheduler) and (inverts or strength < 1) else scheduler

    def _noise(self, like: Tensor) -> Tensor:
        return randn_tensor(like.shape, self.generator, like.device, like.dtype)

    def _noised(self, clean: Tensor, plan: Plan, scheduler: BaseScheduler, strength: float) -> Tensor:
        """As `sample` takes it, which multiplies its start by the plan's `noise_scale`."""
        if strength == 1:
            return self._noise(clean)
        sigma_bars = torch.tensor(
            [scheduler.sigma_bar_of_strength(strength, self.mu), plan.origin], dtype=torch.float64
        )
        named, first = (plan.family.level(each) for each in sigma_bars)
        # The two differ where the network is not trusted as high as the named level.
        scale = float(first.norm / named.norm) / plan.noise_scale
        return process.diffuse(clean, self._noise(clean), named.cast_like(clean)) * scale

    def _with_stock_scheduler(self, network: NetworkCall, clean: Tensor, strength: float) -> Tensor:
        """A copy whose schedule ends at the named level spends all its steps below it."""
        family, kind = self.solver.family, type(self.scheduler)
        if not isinstance(family, DDPM) or not accepted_by(kind, {"trained_betas": None}):
            raise ValueError(f"a {kind.__name__} cannot start at a given level; use ProbabilityFlowScheduler")
        betas = family.betas[: max(1, round(strength * family.num_train_timesteps))].tolist()
        shorter = {"trained_betas": betas, "num_train_timesteps": len(betas), "rescale_betas_zero_snr": False}
        scheduler = kind.from_config(
            self.scheduler.config, **accepted_by(kind, shorter | {"timestep_spacing": "trailing"})
        )
        scheduler.set_timesteps(steps := min(self.steps, len(betas)))
        start = scheduler.add_noise(clean, self._noise(clean), scheduler.timesteps[:1]) / scheduler.init_noise_sigma
        return run_scheduler(network, scheduler, steps, start, None, self.generator, self.after_step, self.progress)
