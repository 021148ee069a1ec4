"""Rectified flow (Liu et al., arXiv 2209.03003): x = (1 − s) x₀ + s ε. The network is told T · s, and gives ε − x₀."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.families.base import Family, StockScheduler, Tuning
from ddim_ext.core.process import Level

_EULER_AND_HEUN = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")


@dataclass(kw_only=True, eq=False)
class Flow(Family):
    prediction_type: str = "flow_prediction"
    shift: float = 1.0
    flow_shift: float | None = None  # what UniPC and DPM-Solver call the shift
    use_dynamic_shifting: bool = False
    time_shift_type: str = "exponential"
    shift_terminal: float | None = None
    invert_sigmas: bool = False
    # Pipelines read these four to work out `mu`.
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096

    name = "flow-matching"
    prediction_types = ("flow_prediction",)
    spacings = ("linspace", "trailing")
    unsupported: ClassVar = {
        **dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"), False),
        **dict.fromkeys(("scale_factors", "upscale_mode", "stages")),  # samplers that change the size as they go
        "stochastic_sampling": False,
        "final_sigmas_type": "zero",
        "prediction_type": "flow_prediction",
    }
    pipeline_hints: ClassVar = {"use_flow_sigmas": True}
    _shifts_last_level_twice = True  # as stock Euler does, unless its shift is dynamic

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("shift", self.shift, 1e-3, 1e3)
        if self.flow_shift is not None:
            checks.number("flow_shift", self.flow_shift, 1e-3, 1e3)
            if self.shift != 1:
                raise ValueError(f"this config has flow_shift={self.flow_shift}; change that, and not shift")
        checks.number("shift_terminal", self.shift_terminal or 0, 0, 0.9)
        checks.one_of("time_shift_type", self.time_shift_type, ("exponential", "linear"))
        checks.flag("use_dynamic_shifting", self.use_dynamic_shifting)
        checks.flag("invert_sigmas", self.invert_sigmas)

    @classmethod
    def describes(cls, config: Mapping[str, Any]) -> bool:
        says_so = config.get("prediction_type") == "flow_prediction" or config.get("use_flow_sigmas") is True
        return says_so or "shift" in config

    @classmethod
    def options_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        # A swap between stock classes leaves the last one's keys behind, after those of the class in use.
        name, shifts = config.get("_class_name"), [key for key in config if key in ("shift", "flow_shift")]
        if name in _EULER_AND_HEUN or (name is None and shifts[:1] == ["shift"]):
            config = _without(config, "flow_shift", "prediction_type", "final_sigmas_type")
        elif config.get("flow_shift") is not None:
            if config.get("use_flow_sigmas") is False:
                raise ValueError("ddim-ext cannot honour use_flow_sigmas=False in a flow model's scheduler config")
            config = _without(config, "shift")
        elif name is not None and "prediction_type" not in config:
            raise ValueError(f"ddim-ext cannot honour the config of a {name}")
        return super().options_from(config)

    def stock_schedulers(self) -> list[StockScheduler]:
        shifts = dict.fromkeys((self._factor, 1.0, 3.0, 6.0))
        solvers = () if self.invert_sigmas else ("UniPCMultistepScheduler", "DPMSolverMultistepScheduler")
        return [(_EULER_AND_HEUN[0], {"shift": shift}) for shift in shifts] + [
            (name, {"use_flow_sigmas": True, "flow_shift": shift}) for name in solvers for shift in shifts
        ]

    @property
    def _factor(self) -> float:
        """A shift multiplies σ̄ by this."""
        return 1.0 if self.use_dynamic_shifting else self.flow_shift or self.shift

    def with_mu(self, mu: float | None) -> Family:
        if not self.use_dynamic_shifting:
            return self
        checks.number("mu, which use_dynamic_shifting needs,", mu, -1e3, 1e3)
        assert mu is not None
        shift = math.exp(mu) if self.time_shift_type == "exponential" else mu
        fixed = replace(self, shift=shift, flow_shift=None, use_dynamic_shifting=False)
        fixed._shifts_last_level_twice = False
        return fixed

    @property
    def sigma_bar_range(self) -> tuple[float, float]:
        lowest = self.shift_terminal or 0.001
        return lowest / (1 - lowest), 999

    @property
    def noise_sigma_bar(self) -> float:
        return math.inf

    def level(self, sigma_bar: Tensor) -> Level:
        return Level(1 / (1 + sigma_bar), 1 / (1 + 1 / sigma_bar))

    def model_timesteps(self, grid: Tensor) -> Tensor:
        return self.num_train_timesteps - grid if self.invert_sigmas else grid

    def sigma_bar_at(self, timesteps: Tensor) -> Tensor:
        grid = self.model_timesteps(timesteps)  # which is its own inverse
        return grid / (self.num_train_timesteps - grid)

    def check_timesteps(self, timesteps: Tensor) -> None:
        if not ((timesteps >= 0) & (timesteps <= self.num_train_timesteps)).all():
            raise ValueError(f"timesteps must lie between 0 and {self.num_train_timesteps}; got {timesteps.tolist()}")

    def clean_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        return torch.ones_like(level.sigma), level.sigma if self.invert_sigmas else -level.sigma

    def velocity(self, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        return clean - noise if self.invert_sigmas else noise - clean

    def sigmas(self, sigma_bars: Tensor) -> Tensor:
        alpha, sigma = self.level(sigma_bars)
        return alpha if self.invert_sigmas else sigma

    @property
    def default_spacing(self) -> str:
        return "linspace" if self.flow_shift is None else "trailing"

    def tuning(self, bounded_data: bool | None) -> Tuning:
        # A larger shift goes with larger images, whose layout forms earlier. Their finest detail forms no earlier.
        return Tuning(top=60 * math.sqrt(self._factor / 3), bottom=0.0 if self.shift_terminal else 0.21)

    def grid_at(self, sigma_bars: Tensor) -> Tensor:
        return self.num_train_timesteps * self.level(sigma_bars).sigma

    @property
    def grid_range(self) -> tuple[float, float]:
        return 1e-9, self.num_train_timesteps

    def stock_grid(self, spacing: str, count: int) -> Tensor:
        """`linspace` is stock Euler's, and `trailing` is what Flux passes."""
        last = min(0.5, 1 / self.num_train_timesteps) if spacing == "linspace" else 1 / count
        last = self._shifted(last) if spacing == "linspace" and self._shifts_last_level_twice else last
        return self.grid_of_sigmas(torch.linspace(1, last, count, dtype=torch.float64).tolist())

    def grid_of_sigmas(self, sigmas: Sequence[float]) -> Tensor:
        """Here `sigmas` are values of s, before the shift."""
        checks.falling("sigmas", sigmas, 1e-12, 1)
        shares = self._shifted(torch.tensor(sigmas, dtype=torch.float64))
        if self.shift_terminal and shares[-1] < 1:
            shares = 1 - (1 - shares) * (1 - self.shift_terminal) / (1 - shares[-1])
        return self.num_train_timesteps * shares

    def _shifted(self, shares: Any) -> Any:
        return self._factor * shares / (self._factor * shares + (1 - shares))


def _without(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


FAMILY = Flow
