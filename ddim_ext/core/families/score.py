"""Variance-exploding score models (Song et al., arXiv 2011.13456): the network takes x̄ and σ̄, and gives the score.

Their samples are variance-preserving outside the network, and their grids count timesteps as DDPM's do.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.betas import betas_from_alpha_bar
from ddim_ext.core.families.base import StockScheduler, Tuning
from ddim_ext.core.families.ddpm import DDPM, PHOTOGRAPHS
from ddim_ext.core.process import Level


@dataclass(kw_only=True, eq=False)
class Score(DDPM):
    name = "variance-exploding"
    prediction_types = ("score",)
    pixel_range = (0, 1)

    def _betas(self) -> Tensor:
        checks.number("sigma_min", self.sigma_min, 1e-8)
        checks.number("sigma_max", self.sigma_max, self.sigma_min * 1.001)
        ends = math.log10(self.sigma_min), math.log10(self.sigma_max)
        return betas_from_alpha_bar(1 / (1 + torch.logspace(*ends, self.num_train_timesteps, dtype=torch.float64) ** 2))

    @classmethod
    def describes(cls, config: Mapping[str, Any]) -> bool:
        return "correct_steps" in config or config.get("prediction_type") == "score"

    @classmethod
    def options_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        scales = {key: config.get(key) for key in ("num_train_timesteps", "sigma_min", "sigma_max")}
        return {"prediction_type": "score", **scales}

    def stock_schedulers(self) -> list[StockScheduler]:
        return [("ScoreSdeVeScheduler", {})]

    def model_timesteps(self, grid: Tensor) -> Tensor:
        return super().sigma_bar_at(grid.double()).float()

    def sigma_bar_at(self, timesteps: Tensor) -> Tensor:
        return timesteps

    def check_timesteps(self, timesteps: Tensor) -> None:
        pass

    def input_scale(self, level: Level) -> Tensor:
        return 1 / level.alpha

    def clean_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        return 1 / level.alpha, level.sigma_bar**2

    def tuning(self, bounded_data: bool | None) -> Tuning:
        return PHOTOGRAPHS


FAMILY = Score
