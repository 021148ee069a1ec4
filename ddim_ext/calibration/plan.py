"""A calibrated sampler as a plan."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddim_ext.calibration.update.basis import Basis, channels_and_sides, has_channels_last
from ddim_ext.calibration.update.step import HISTORY, Update
from ddim_ext.core.clipping import Clipping, clamped
from ddim_ext.core.families import Family
from ddim_ext.core.families.base import Tuning
from ddim_ext.core.ode import ODEPlan, with_newest
from ddim_ext.core.plans import Plan, Step
from ddim_ext.core.tensors import without_autocast

_KEPT_SHAPES = 16


class SpectralPlan(Plan):
    """Each update sees the state and the last estimates as variance-preserving coefficients in a basis."""

    def __init__(self, family: Family, grid: Tensor, clipping: Clipping) -> None:
        super().__init__(family, grid, clipping, from_noise=True)
        self._rescalings = [(into, back) for into, back in torch.stack(self.rescalings, dim=1).float().tolist()]

    def _update(self, index: Any, now: Step, variance_output: Tensor | None, noise: Tensor | None) -> Step:
        basis, (into, back) = self._basis_for(now.state), self._rescalings[index]
        with without_autocast(now.state):
            estimates, history = with_newest(basis.analyse(now.clean), now.history, HISTORY)
            state = basis.analyse(now.state if into == 1 else now.state * into)
            state = self._next_state(index, torch.stack([state, *estimates], dim=1), basis)
        state = state if back == 1 else state * back
        return Step(clamped(state, now.bound) if index == len(self) - 1 else state, now.clean, history, now.bound)

    def _basis_for(self, samples: Tensor) -> Basis:
        raise NotImplementedError

    def _next_state(self, index: int, terms: Tensor, basis: Basis) -> Tensor:
        raise NotImplementedError


class CalibratedPlan(SpectralPlan):
    """At another size than it was fitted for, each update is blended with the default solver's.

    A network's errors change with the size, so the fitted update alone does worse there than that solver.
    """

    def __init__(
        self, family: Family, grid: Tensor, clipping: Clipping, tuning: Tuning, basis: Basis, updates: Sequence[Update]
    ) -> None:
        super().__init__(family, grid, clipping)
        self._basis, self._updates = basis, tuple(updates)
        self._solver_rows = ODEPlan(
            family, grid, clipping, True, tuning, order=3, heun=False
        ).variance_preserving_rows()
        self._placed = {(basis.shape, torch.device("cpu"), torch.float32): (basis, self._updates)}

    def _parts_for(self, shape: tuple[int, ...], like: Tensor) -> tuple[Basis, tuple[Update, ...]]:
        key = shape, like.device, like.dtype
        if (parts := self._placed.get(key)) is None:
            basis, updates, fitted = self._basis, self._updates, self._basis.shape
            if shape != fitted:
                if _kind_of(shape) != _kind_of(fitted):
                    raise ValueError(
                        f"this scheduler is calibrated for samples of shape {list(fitted)}, and other sizes of those; "
                        f"for {list(shape)}, run calibrate on that model"
                    )
                basis = Basis.of(basis.colours, shape, fitted)
                ratio = math.prod(shape) / math.prod(fitted)
                share = 1 / (1 + max(ratio, 1 / ratio) ** 0.4)
                updates = tuple(each.blended(row, share) for each, row in zip(updates, self._solver_rows, strict=True))
            if len(self._placed) >= _KEPT_SHAPES and not like.is_cuda:  # a CUDA graph holds their addresses
                self._placed.clear()
            parts = self._placed[key] = cast_like((basis, updates), like)
        return parts

    def _basis_for(self, samples: Tensor) -> Basis:
        return self._parts_for(tuple(samples.shape[1:]), samples)[0]

    def _next_state(self, index: int, terms: Tensor, basis: Basis) -> Tensor:
        return self._parts_for(basis.shape, terms)[1][index](terms, basis)


def _kind_of(shape: Sequence[int]) -> tuple[int, bool, int]:
    return len(shape), has_channels_last(shape), channels_and_sides(shape)[0]


def cast_like(holder: Any, samples: Tensor) -> Any:
    """Dataclasses and tuples of tensors, on the samples' device and in their precision."""
    if isinstance(holder, Tensor):
        return holder.to(samples) if holder.is_floating_point() else holder.to(samples.device)
    if isinstance(holder, tuple):
        return tuple(cast_like(each, samples) for each in holder)
    if names := getattr(type(holder), "__match_args__", None):  # a dataclass's fields, in a form that compiles
        return type(holder)(*[cast_like(getattr(holder, name), samples) for name in names])
    return holder
