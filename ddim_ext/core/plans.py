"""A sampler as a plan: a grid of levels and an update, worked out once and never changed. A run holds its own state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddim_ext.core.clipping import Bound, Clipping
from ddim_ext.core.denoiser import Call, Conditions, Denoiser, Estimate
from ddim_ext.core.families import Family
from ddim_ext.core.tensors import Table, to_device_async

type History = tuple[Tensor, ...]  # what an update keeps of earlier estimates, newest first


class Step(NamedTuple):
    """Where a run stands after a network call."""

    state: Tensor
    clean: Tensor
    history: History
    bound: Bound


class Plan(ABC):
    """`timesteps` has an entry for each network call, which for most plans is one for each entry of `grid`.

    With `from_noise`, the first sample is the family's first noise even where the grid begins lower.
    """

    is_stochastic = False

    def __init__(
        self, family: Family, grid: Tensor, clipping: Clipping, from_noise: bool = False, calls: Tensor | None = None
    ) -> None:
        self.family, self.grid, self.clipping, self.from_noise = family, grid, clipping, from_noise
        timesteps = family.model_timesteps(grid if calls is None else calls)
        self.timesteps = timesteps.float() if timesteps.is_floating_point() else timesteps

        columns = family.call_at(timesteps.double())
        self.sigma_bars: Tensor = columns.sigma_bar
        self.origin = family.noise_sigma_bar if from_noise else float(self.sigma_bars[0])
        self.noise_scale = family.noise_scale(self.origin)
        # Noise that was scaled for a higher level shrinks to the first call's.
        self.first_timestep = self.timesteps[0].item()
        self.first_shrink = family.noise_scale(float(self.sigma_bars[0])) / self.noise_scale
        shrink = torch.ones_like(self.sigma_bars)
        shrink[0] = self.first_shrink
        columns = columns._replace(
            input_scale=columns.input_scale * shrink, sample_weight=columns.sample_weight * shrink
        )
        self._calls = Table(torch.stack(columns, dim=1))
        self._timesteps = Table(self.timesteps.double())
        self._indices = {timestep: index for index, timestep in enumerate(self.timesteps.tolist())}
        self._calls_by_device: dict[torch.device, list[Call]] = {}

    def __len__(self) -> int:
        return len(self.timesteps)

    def call(self, index: int | Tensor, samples: Tensor) -> Call:
        return Call(*self._calls.row(index, samples))

    def calls_on(self, device: torch.device) -> list[Call]:
        """Every call, with its timestep already on the device, so that a CUDA graph can record the loop."""
        if device not in self._calls_by_device:
            with torch.inference_mode(False):  # a later run may need gradients
                timesteps = to_device_async(self.timesteps, device).unbind()
            self._calls_by_device[device] = [self.call(k, t)._replace(timestep=t) for k, t in enumerate(timesteps)]
        return self._calls_by_device[device]

    def is_at(self, index: int, timestep: float) -> bool:
        expected: Any = self._timesteps.row(index, self.timesteps)
        return abs(expected - timestep) <= 1e-6 * max(1, abs(expected))

    def index_of(self, timestep: float | Tensor, samples: Tensor) -> int | Tensor | None:
        """The call at this timestep: the later one, where Heun has two. For a tensor, the nearest."""
        if isinstance(timestep, Tensor):
            given = to_device_async(timestep, samples.device).reshape(-1, 1)
            return len(self) - 1 - (self._timesteps.cast_like(samples) - given).abs().flip(1).argmin(1)
        if timestep in self._indices:
            return self._indices[timestep]
        return next((index for index in reversed(range(len(self))) if self.is_at(index, timestep)), None)

    @property
    def rescalings(self) -> tuple[Tensor, Tensor]:
        """For each call, what makes its sample variance-preserving, and what makes the next one the family's again."""
        norms = self.family.level(self.sigma_bars.new_tensor([self.origin, *self.sigma_bars[1:], 0])).norm
        return 1 / norms[:-1], norms[1:]

    def advance(
        self, index: int | Tensor, state: Tensor, estimate: Estimate, last: Step | None, noise: Tensor | None = None
    ) -> Step:
        """The step after call `index`. `last` is the run's step before it, if there was one."""
        if last is None:
            history: History = ()
            bound = self.clipping.bound_for(estimate.clean, self.call(index, state))
        else:
            history, bound = last.history, last.bound
        clean = self.clipping(estimate.clean, bound)
        return self._update(index, Step(state, clean, history, bound), estimate.variance_output, noise)

    @abstractmethod
    def _update(self, index: Any, now: Step, variance_output: Tensor | None, noise: Tensor | None) -> Step:
        """`now` holds the sample that the network saw, its clipped estimate, and the history before that."""


def sample(
    denoiser: Denoiser,
    plan: Plan,
    noise: Tensor,
    conditions: Conditions | None = None,
    *,
    step_noise: Callable[[int], Tensor] | None = None,
    after_step: Callable[[int, Step], Tensor | None] | None = None,
    progress: Callable[[list[Call]], Iterable[Call]] = iter,
) -> Tensor:
    """The one loop: from unit noise to the last state of a plan.

    Args:
        step_noise: gives the noise that a stochastic plan adds after each call.
        after_step: sees each step, and may return another state to go on from.
    """
    state, step = noise if plan.noise_scale == 1 else noise * plan.noise_scale, None
    for index, call in enumerate(progress(plan.calls_on(noise.device))):
        estimate = denoiser(state, call, conditions or {})
        step = plan.advance(index, state, estimate, step, step_noise(index) if step_noise else None)
        changed = after_step(index, step) if after_step else None
        state = step.state if changed is None else changed
    return state
