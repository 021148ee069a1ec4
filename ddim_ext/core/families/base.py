"""What a family of models decides: α and σ at a level, what the network is told, and what its output means.

A grid lists levels in the family's own time, which falls with the noise. For most families that
is the timestep that the network is told.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.denoiser import Call
from ddim_ext.core.process import Level

MAX_TIMESTEPS = 100_000

type StockScheduler = tuple[str, dict[str, Any]]  # a diffusers class's name, and its options


class Tuning(NamedTuple):
    """The default solver's constants. docs/mathematics.md says how they are used."""

    top: float = 60
    bottom: float = 0.3
    knee: float = 3
    full_order_steps: int = 20
    """With fewer steps the solver's third order is damped, because guided estimates change too abruptly for it."""
    ceiling: float = float("inf")
    """The σ̄ above which the network is not trusted."""


@dataclass(kw_only=True, eq=False)
class Family(ABC):
    """The fields are the keys of a scheduler config that describe the model, with their stock names and defaults."""

    num_train_timesteps: int = 1000
    prediction_type: str = "epsilon"

    name: ClassVar[str]
    prediction_types: ClassVar[tuple[str, ...]]
    spacings: ClassVar[tuple[str, ...]] = ()
    """Stock's grids for this family alone, which `stock_grid` makes."""
    unsupported: ClassVar[dict[str, Any]] = {}
    """Stock keys that change the levels or the model, each with the one value that we can honour."""
    pipeline_hints: ClassVar[dict[str, Any]] = {}
    """Config keys that ask stock pipelines to leave the grid to the scheduler."""
    pixel_range: ClassVar[tuple[int, int]] = (-1, 1)

    def __post_init__(self) -> None:
        checks.whole_number("num_train_timesteps", self.num_train_timesteps, 1, MAX_TIMESTEPS)
        checks.one_of(f"prediction_type, for {self.name} models,", self.prediction_type, self.prediction_types)

    # Configs

    @classmethod
    def config_keys(cls) -> list[str]:
        return [each.name for each in fields(cls)]

    @property
    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.config_keys()}

    @classmethod
    @abstractmethod
    def describes(cls, config: Mapping[str, Any]) -> bool:
        """Whether a scheduler's config, or the options of one of ours, belongs to this family."""

    @classmethod
    def options_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The fields' values in another scheduler's config."""
        for key, harmless in cls.unsupported.items():
            if config.get(key) not in (None, harmless):
                raise ValueError(f"ddim-ext cannot honour {key}={config[key]!r} in the scheduler config")
        for each in fields(cls):
            if each.name in config and config[each.name] is None and each.default is not None:
                raise ValueError(f"{each.name} is null in the scheduler config; give it a value")
        return {key: config[key] for key in cls.config_keys() if config.get(key) is not None}

    @abstractmethod
    def stock_schedulers(self) -> list[StockScheduler]:
        """The plain stock scheduler for this model, and then the strong ones."""

    # Levels. Those that take tensors work on any device, and read nothing from it.

    @property
    @abstractmethod
    def sigma_bar_range(self) -> tuple[float, float]:
        """The lowest and the highest finite σ̄ that a grid may hold."""

    @property
    def noise_sigma_bar(self) -> float:
        """The level that the first noise belongs to."""
        return self.sigma_bar_range[1]

    def level(self, sigma_bar: Tensor) -> Level:
        return Level.variance_preserving(sigma_bar)

    @abstractmethod
    def sigma_bar_at(self, timesteps: Tensor) -> Tensor:
        """σ̄ at the timesteps that the network is told."""

    @abstractmethod
    def clean_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        """The (p, q) for which x̂₀ = p · sample + q · the network's output."""

    def input_scale(self, level: Level) -> Tensor | float:
        """What a sample is multiplied by before the network sees it."""
        return 1.0

    def noise_scale(self, sigma_bar: float) -> float:
        """What pipelines multiply unit noise by, to begin at this level."""
        return 1.0

    def velocity(self, clean: Tensor, noise: Tensor, level: Level) -> Tensor:
        return (level.alpha * noise - level.sigma * clean) / level.norm

    def sigmas(self, sigma_bars: Tensor) -> Tensor:
        """These levels as stock's `scheduler.sigmas` lists them."""
        return sigma_bars

    def check_timesteps(self, timesteps: Tensor) -> None:  # noqa: B027
        """Refuse timesteps that have no level."""

    def call_at(self, timesteps: Tensor) -> Call:
        level = self.level(sigma_bar := self.sigma_bar_at(timesteps))
        return Call(timesteps, sigma_bar, self.input_scale(level), *self.clean_weights(level))

    # Grids, which are made on the host in float64.

    @property
    def max_steps(self) -> int:
        return MAX_TIMESTEPS

    @property
    @abstractmethod
    def default_spacing(self) -> str:
        """The grid of a first-order sampler."""

    def tuning(self, bounded_data: bool | None) -> Tuning:
        return Tuning()

    def with_mu(self, mu: float | None) -> Family:
        """The family at the image size for which a pipeline passes this `mu`."""
        return self

    @abstractmethod
    def grid_at(self, sigma_bars: Tensor) -> Tensor:
        """The grid entries of exactly these σ̄."""

    def rounded(self, grid: Tensor) -> Tensor:
        """The nearest falling grid that the network was trained on."""
        return grid

    def steps_below(self, sigma_bar: float) -> int:
        """The longest rounded grid that stays at or below this level."""
        return self.max_steps

    def stock_grid(self, spacing: str, count: int) -> Tensor:
        """One of `spacings`."""
        raise NotImplementedError

    def model_timesteps(self, grid: Tensor) -> Tensor:
        """What the network is told at these grid entries."""
        return grid

    def sigma_bars_of(self, grid: Tensor) -> Tensor:
        return self.sigma_bar_at(self.model_timesteps(grid).double())

    @property
    def grid_range(self) -> tuple[float, float]:
        ends = torch.tensor([self.sigma_bar_range[0], self.noise_sigma_bar], dtype=torch.float64)
        low, high = self.grid_at(ends).tolist()
        return low, high

    def grid_of_sigmas(self, sigmas: Sequence[float]) -> Tensor:
        """The grid for `set_timesteps(sigmas=...)`, which here are σ̄."""
        low, high = self.sigma_bar_range
        # The margin admits published grids, whose ends are rounded.
        checks.falling("sigmas", sigmas, low, high, margin=0.02)
        return self.grid_at(torch.tensor(sigmas, dtype=torch.float64))
