"""DDPM (Ho et al., arXiv 2006.11239): α² + σ² = 1 at whole timesteps, and the network is told the timestep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import betas
from ddim_ext.core.families.base import Family, StockScheduler, Tuning
from ddim_ext.core.process import Level
from ddim_ext.core.tensors import to_device_async

LEARNED_VARIANCES = ("learned", "learned_range")
_VARIANCE_TYPES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", *LEARNED_VARIANCES)

# Photographs in pixel space gain fine detail until late, so their estimates are extrapolated further.
PHOTOGRAPHS = Tuning(knee=0.7, full_order_steps=1)


@dataclass(kw_only=True, eq=False)
class DDPM(Family):
    num_train_timesteps: int = None  # type: ignore[assignment]  # by default 1000, or as many as `trained_betas`
    beta_start: float = 0.0001
    beta_end: float = 0.02
    beta_schedule: str = "linear"
    trained_betas: Any = None
    rescale_betas_zero_snr: bool = False
    variance_type: str = "fixed_small"
    steps_offset: int = 0
    sigma_min: Any = None  # these two are for score models
    sigma_max: Any = None

    name: ClassVar[str] = "DDPM"
    prediction_types: ClassVar[tuple[str, ...]] = ("epsilon", "sample", "v_prediction")
    spacings = ("leading", "trailing", "linspace", "quadratic")
    unsupported: ClassVar = {"snr_shift_scale": 1.0, "timestep_type": "discrete"}

    def __post_init__(self) -> None:
        if (given := self.trained_betas) is not None:
            try:
                self.trained_betas = torch.as_tensor(given, dtype=torch.float64).flatten().tolist()
            except (TypeError, ValueError) as error:
                raise ValueError(f"trained_betas must be a list of numbers; got {str(given)[:40]}") from error
        if self.num_train_timesteps is None:
            self.num_train_timesteps = 1000 if given is None else len(self.trained_betas)
        super().__post_init__()
        checks.whole_number("steps_offset", self.steps_offset, 0)
        checks.one_of("beta_schedule", self.beta_schedule, betas.BETA_SCHEDULES)
        checks.one_of("variance_type", self.variance_type, _VARIANCE_TYPES)
        checks.number("beta_start", self.beta_start, 0, 1)
        checks.number("beta_end", self.beta_end, 0, 1)
        checks.flag("rescale_betas_zero_snr", self.rescale_betas_zero_snr)

        self.betas = self._betas()
        if not (self.betas[0] > 0 and (self.betas >= 0).all() and (self.betas[:-1] < 1).all() and self.betas[-1] <= 1):
            raise ValueError("betas must lie between 0 and 1, and the first must be above 0")
        # Rounded as stock rounds it, since that is what the network was trained on.
        rounded, exact = (1 - self.betas).cumprod(0).double(), (1 - self.betas.double()).cumprod(0)
        self.alpha_bars = rounded.where((rounded > 0) & (rounded < 1), exact)
        self.sigma_bars = (1 - self.alpha_bars).sqrt() / self.alpha_bars.sqrt()
        self._finite_sigma_bars = self.sigma_bars[self.sigma_bars.isfinite()]
        if self.alpha_bars[-1] == 0 and self.prediction_type == "epsilon":
            raise ValueError(
                "zero terminal SNR needs prediction_type 'v_prediction' or 'sample': "
                "at pure noise, an epsilon prediction says nothing about the image"
            )

    def _betas(self) -> Tensor:
        count = self.num_train_timesteps
        if self.trained_betas is None:
            found = betas.named_betas(self.beta_schedule, count, self.beta_start, self.beta_end)
        elif len(found := torch.tensor(self.trained_betas, dtype=torch.float32)) != count:
            raise ValueError(f"trained_betas has {len(found)} entries, but num_train_timesteps is {count}")
        return betas.with_zero_terminal_snr(found) if self.rescale_betas_zero_snr else found

    @classmethod
    def describes(cls, config: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def options_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        is_a_schedulers = config.keys() & {"_class_name", "_use_default_values", "sigma_max"}
        if is_a_schedulers and "beta_schedule" not in config and config.get("trained_betas") is None:
            name = config.get("_class_name") or "The scheduler config"
            raise ValueError(f"{name} has no beta schedule, and is of no other family that ddim-ext knows")
        # Stock's `sigma_min` and `sigma_max` only bound its Karras grid, and its solvers leave the variance null.
        unused = {"sigma_min", "sigma_max", *["variance_type"] * (config.get("variance_type") is None)}
        return super().options_from({key: each for key, each in config.items() if key not in unused})

    def stock_schedulers(self) -> list[StockScheduler]:
        solvers = ("UniPCMultistepScheduler", "DEISMultistepScheduler", "DPMSolverMultistepScheduler")
        return [("DDIMScheduler", {})] + [
            (name, {"solver_order": order} | grid)
            for name in solvers
            for order in (2, 3)
            for grid in ({}, {"use_karras_sigmas": True})
        ]

    @property
    def sigma_bar_range(self) -> tuple[float, float]:
        return float(self._finite_sigma_bars[0]), float(self._finite_sigma_bars[-1])

    @property
    def noise_sigma_bar(self) -> float:
        return float(self.sigma_bars[-1])

    def sigma_bar_at(self, timesteps: Tensor) -> Tensor:
        """Between whole timesteps it is linear in log σ̄. Timestep −1 is the clean image."""
        table = to_device_async(self.sigma_bars.to(timesteps.dtype), timesteps.device)
        below, above = (
            table.index_select(0, each.long().flatten()).view_as(timesteps)
            for each in (timesteps.floor().clamp(min=0), timesteps.ceil().clamp(min=0))
        )
        share = timesteps.frac()
        return (below ** (1 - share) * above**share).where(timesteps >= 0, 0)

    def check_timesteps(self, timesteps: Tensor) -> None:
        last = self.num_train_timesteps - 1
        if not ((timesteps >= -1) & (timesteps <= last)).all():
            raise ValueError(f"timesteps must lie between 0 and {last}; got {timesteps.tolist()}")

    def clean_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        alpha, sigma = level
        if self.prediction_type == "epsilon":
            return 1 / alpha, -sigma / alpha
        if self.prediction_type == "v_prediction":
            return alpha, -sigma
        return torch.zeros_like(alpha), torch.ones_like(alpha)

    @property
    def max_steps(self) -> int:
        return self.num_train_timesteps

    @property
    def default_spacing(self) -> str:
        return "trailing"

    @property
    def _has_steep_top(self) -> bool:
        """Whether the last tenth of timesteps spans most of log σ̄, as on a cosine schedule."""
        return self.noise_sigma_bar > max(160.0, 10 * float(self.sigma_bars[int(0.9 * self.num_train_timesteps)]))

    @property
    def has_untrained_top(self) -> bool:
        """An ε network has then barely seen the levels at which its error counts most."""
        return self.prediction_type == "epsilon" and self._has_steep_top

    def tuning(self, bounded_data: bool | None) -> Tuning:
        if self.has_untrained_top:
            return Tuning(ceiling=15)
        if bounded_data is False:  # no clipping can hold back the error of a latent ε model, so it starts lower
            return Tuning(ceiling=30) if self.prediction_type == "epsilon" else Tuning()
        is_like_ho_et_als = self.noise_sigma_bar > 15 and not self._has_steep_top
        return PHOTOGRAPHS if is_like_ho_et_als else Tuning()

    def grid_at(self, sigma_bars: Tensor) -> Tensor:
        known = self._finite_sigma_bars.log()
        grid = torch.tensor(np.interp(sigma_bars.log().numpy(), known.numpy(), np.arange(len(known))))
        return grid.where(sigma_bars.isfinite(), self.num_train_timesteps - 1)

    def rounded(self, grid: Tensor) -> Tensor:
        return distinct(grid.round().long(), self.num_train_timesteps)

    def steps_below(self, sigma_bar: float) -> int:
        return max(1, int((self.sigma_bars <= sigma_bar).sum()))

    def stock_grid(self, spacing: str, count: int) -> Tensor:
        total, steps = self.num_train_timesteps, torch.arange(count, dtype=torch.float64)
        if spacing == "leading":
            return steps.flip(0) * (total // count) + self.steps_offset
        if spacing == "trailing":
            return (total - steps * (total / count)).round() - 1
        if spacing == "linspace":
            return (steps * ((total - 1) / (count - 1))).flip(0)
        return (steps.flip(0) ** 2 * (0.8 * total) / (count - 1) ** 2).floor()

    @property
    def grid_range(self) -> tuple[float, float]:
        return 0, self.num_train_timesteps - 1

    def grid_of_sigmas(self, sigmas: Sequence[float]) -> Tensor:
        grid = super().grid_of_sigmas(sigmas)
        # Learned time embeddings take whole timesteps only, so rounding error must not make them fractional.
        return grid.round().where((grid - grid.round()).abs() < 1e-3, grid)


def require_ddpm(family: Family, job: str) -> DDPM:
    if type(family) is not DDPM:
        raise ValueError(f"{job} takes DDPM models, and this one is {family.name}")
    return family


def distinct(timesteps: Tensor, total: int) -> Tensor:
    """Move repeated entries of a falling grid apart, staying inside [0, total)."""
    rank = torch.arange(len(timesteps))
    slack = (timesteps.flip(0) - rank).cummax(0).values.clamp(0, total - len(timesteps))
    return (slack + rank).flip(0)


FAMILY = DDPM
