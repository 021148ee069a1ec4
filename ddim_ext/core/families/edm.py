"""EDM (Karras et al., arXiv 2206.00364): x = x₀ + σ ε, with the preconditioning of the paper's table 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.families.base import Family, StockScheduler, Tuning
from ddim_ext.core.process import Level, karras_levels


@dataclass(kw_only=True, eq=False)
class EDM(Family):
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    sigma_data: float = 0.5
    sigma_schedule: str = "karras"
    rho: float = 7.0

    name = "EDM"
    prediction_types = ("epsilon", "v_prediction")
    spacings = ("karras",)
    # `s_noise` marks a consistency model, which follows no ODE.
    unsupported: ClassVar = {"final_sigmas_type": "zero", "s_noise": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("sigma_min", self.sigma_min, 1e-8)
        checks.number("sigma_max", self.sigma_max, self.sigma_min * 1.001, 1e8)
        checks.number("sigma_data", self.sigma_data, 1e-8, 1e8)
        checks.number("rho", self.rho, 0.1, 1e3)
        checks.one_of("sigma_schedule", self.sigma_schedule, ("karras", "exponential"))

    @classmethod
    def describes(cls, config: Mapping[str, Any]) -> bool:
        return "sigma_data" in config

    @classmethod
    def options_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        if "solver_type" in config and "algorithm_type" not in config:
            raise ValueError("ddim-ext cannot honour CosineDPMSolverMultistepScheduler, whose timestep is atan σ")
        return super().options_from(config)

    def stock_schedulers(self) -> list[StockScheduler]:
        return [("EDMEulerScheduler", {})] + [("EDMDPMSolverMultistepScheduler", {"solver_order": n}) for n in (2, 3)]

    @property
    def sigma_bar_range(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max

    def level(self, sigma_bar: Tensor) -> Level:
        return Level(torch.ones_like(sigma_bar), sigma_bar)

    def sigma_bar_at(self, timesteps: Tensor) -> Tensor:
        return (4 * timesteps).exp()

    def grid_at(self, sigma_bars: Tensor) -> Tensor:
        return sigma_bars.log() / 4

    def input_scale(self, level: Level) -> Tensor:
        return (level.sigma**2 + self.sigma_data**2).rsqrt()

    def clean_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        scale, sign = self.input_scale(level), 1 if self.prediction_type == "epsilon" else -1
        return (self.sigma_data * scale) ** 2, sign * level.sigma * self.sigma_data * scale

    def noise_scale(self, sigma_bar: float) -> float:
        return math.hypot(sigma_bar, 1)

    @property
    def default_spacing(self) -> str:
        return self.sigma_schedule

    def stock_grid(self, spacing: str, count: int) -> Tensor:
        return self.grid_at(karras_levels(count, self.sigma_max, self.sigma_min, self.rho))

    def tuning(self, bounded_data: bool | None) -> Tuning:
        return Tuning(top=120 * self.sigma_data, bottom=0.6 * self.sigma_data)


FAMILY = EDM
