"""A sampler fitted to one checkpoint."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.fitted.basis import BANDS, Basis
from ddim_ext.core.fitted.detail import Detail
from ddim_ext.core.fitted.layout import Layout
from ddim_ext.core.fitted.update import HISTORY, Update
from ddim_ext.core.process import without_autocast
from ddim_ext.schedulers.base import Row, remembering
from ddim_ext.schedulers.multistep import MultistepScheduler

MAX_SIDE = 2048  # the basis is a matrix for each side

_HOW = "calibrate(pipe, num_inference_steps={0}), or `ddim-ext calibrate MODEL --num_inference_steps {0}`"


def pack_updates(colours: Tensor, updates: Sequence[Update]) -> str:
    """As text, because a scheduler is its config: that alone goes through every stock save, push and swap."""
    tensors = {"colours": colours}
    for step, update in enumerate(updates):
        for part in filter(None, (update, update.layout, update.detail)):
            tensors |= {f"{step}.{name}": each for name, each in vars(part).items() if isinstance(each, Tensor)}
    return base64.b64encode(safetensors.torch.save({k: v.contiguous().clone() for k, v in tensors.items()})).decode()


def _unpack_updates(text: str, count: int, shape: Sequence[int]) -> tuple[Tensor, list[Update]]:
    tensors = safetensors.torch.load(base64.b64decode(text))

    def part(kind: Any, step: int) -> Any:
        found = {each.name: tensors[key] for each in fields(kind) if (key := f"{step}.{each.name}") in tensors}
        return kind(**found) if found else None

    updates = []
    for step in range(count):
        gains, layout = tensors[f"{step}.gains"], part(Layout, step)
        if gains.shape[1] != shape[0] or (layout and layout.places.max() >= math.prod(shape)):
            raise ValueError(f"its updates are not for samples of shape {list(shape)}")
        # Format 1 has one gain for each ring, which stands for all of that ring's sectors.
        updates.append(Update(gains.repeat_interleave(BANDS // gains.shape[-1], -1), layout, part(Detail, step)))
    return tensors["colours"], updates


def _beside(holder: Any, sample: Tensor) -> Any:
    """A dataclass of tensors, on the sample's device and in its precision."""
    if isinstance(holder, Tensor):
        return holder.to(sample) if holder.is_floating_point() else holder.to(sample.device)
    if holder is None:
        return None
    return type(holder)(*[_beside(getattr(holder, name), sample) for name in type(holder).__match_args__])


class CalibratedScheduler(MultistepScheduler):
    """Follows one checkpoint's ODE paths in a few calls. `ddim_ext.calibrate` makes one.

    Args:
        calibrations: for each step count, its `timesteps`, its packed `updates`, and the `error` that
            it and the default solver (`ode_error`) made on noises that were not fitted.
        sample_shape: the channels, height and width that it was fitted for.
        fingerprints: identify the weights that it was fitted to.
        base_model: the Hub id of those weights, if they have one.
        **options: the noise schedule and prediction type, as in `BaseScheduler`.
    """

    # `model_index.json` records this, so it must outlast any move of the file.
    __module__ = "ddim_ext"
    _format_version = checks.CALIBRATION_FORMAT_VERSION

    def __init__(
        self,
        *,
        calibrations: Mapping[str, Mapping[str, Any]] | None = None,
        sample_shape: Sequence[int] = (),
        fingerprints: Sequence[str] = (),
        base_model: str | None = None,
        **options: Any,
    ) -> None:
        if not calibrations:
            raise ValueError(f"this config holds no calibration; run {_HOW.format('N')}")
        if not (
            isinstance(calibrations, Mapping) and all(isinstance(v, Sequence) for v in (sample_shape, fingerprints))
        ):
            raise ValueError("calibrations must be a mapping, and sample_shape and fingerprints must be lists")
        fitted = {"calibrations": dict(calibrations), "sample_shape": list(sample_shape)}
        super().__init__(fitted | {"fingerprints": list(fingerprints), "base_model": base_model}, **options)
        self._fits = {}
        try:
            _, height, width = sample_shape
            for side in (height, width):
                checks.whole_number("each side in sample_shape", side, 1, MAX_SIDE)
            for steps, entry in calibrations.items():
                colours, updates = _unpack_updates(entry["updates"], int(steps), sample_shape)
                grid = self._choose_grid(int(steps), entry["timesteps"])
                self._fits[int(steps)] = grid, Basis.of(colours, height, width), updates
        except (AttributeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"the calibration in this scheduler config is damaged: {error!r}") from error

    @property
    def step_counts(self) -> list[int]:
        return sorted(self._fits)

    @property
    def default_steps(self) -> int:
        return self.step_counts[-1]

    @property
    def report(self) -> list[dict[str, Any]]:
        """For each step count, this scheduler's error and the default ODE solver's, on noises that were not fitted."""
        entries = {steps: self.config.calibrations[str(steps)] for steps in self.step_counts}
        return [
            {"calls": steps, "error": each["error"], "ode_error": each["ode_error"]} for steps, each in entries.items()
        ]

    @remembering
    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        if num_inference_steps not in self._fits:
            raise ValueError(
                f"this scheduler is calibrated for num_inference_steps in {self.step_counts}; "
                f"for {num_inference_steps}, run {_HOW.format(num_inference_steps)}"
            )
        grid, self._basis, self._updates = self._fits[num_inference_steps]
        self.num_inference_steps = num_inference_steps
        self._use_table(grid, torch.zeros(HISTORY, len(grid), 0, dtype=torch.float64), device)

    def _restart(self, begin: int | Tensor | None = None) -> None:
        if isinstance(begin, int) and begin:
            raise ValueError("a calibration runs from pure noise; to start midway, use ProbabilityFlowScheduler")
        super()._restart(begin)

    def _advance(self, row: Row, state: Tensor, clean: Tensor) -> Tensor:
        if list(state.shape[1:]) != self.config.sample_shape:
            raise ValueError(
                f"this scheduler is calibrated for samples of shape {self.config.sample_shape}; for "
                f"{list(state.shape[1:])}, run calibrate(pipe, ...) with the keywords that give that size"
            )
        if self._calls == 1:
            self._basis, *self._updates = (_beside(each, state) for each in (self._basis, *self._updates))
        with without_autocast(state):
            estimates = [self._basis.analyse(clean), *self._history]
            self._history = estimates[: HISTORY - 1]
            terms = torch.stack([self._basis.analyse(state), *estimates], dim=1)
            return self._updates[self._calls - 1](terms, self._basis)
