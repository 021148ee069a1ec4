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
from ddim_ext.calibration import binding
from ddim_ext.calibration.plan import CalibratedPlan
from ddim_ext.calibration.update.basis import BANDS, MAX_CHANNELS, Basis, channels_and_sides
from ddim_ext.calibration.update.detail import Detail
from ddim_ext.calibration.update.layout import Layout
from ddim_ext.calibration.update.step import Update
from ddim_ext.core.families import Family
from ddim_ext.core.families.flow import Flow
from ddim_ext.core.plans import Plan
from ddim_ext.schedulers.base import BaseScheduler, Levels, Timestep, host_value
from ddim_ext.schedulers.multistep import MultistepScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

_MAX_VALUES = 2**24
_REPORTED = ("error", "ode_error", "stock_error", "stock_error_2x", "stock", "stock_2x")
_FROM_NOISE = "a calibration runs from pure noise; to start midway, use ProbabilityFlowScheduler"
_HOW = "calibrate(pipe, num_inference_steps={0}), or `ddim-ext calibrate MODEL --num_inference_steps {0}`"


def check_shape(shape: Sequence[int]) -> None:
    for side in shape:
        checks.whole_number("each side in sample_shape", side, 1)
    checks.whole_number("the number of channels in a calibrated sample", channels_and_sides(shape)[0], 1, MAX_CHANNELS)
    checks.whole_number("the number of values in a calibrated sample", math.prod(shape), 1, _MAX_VALUES)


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
        if gains.shape[1] != channels_and_sides(shape)[0] or (layout and layout.places.max() >= math.prod(shape)):
            raise ValueError(f"its updates are not for samples of shape {list(shape)}")
        # Format 1 has one gain for each ring, which stands for all of that ring's sectors.
        updates.append(Update(gains.repeat_interleave(BANDS // gains.shape[-1], -1), layout, part(Detail, step)))
    return tensors["colours"], updates


class CalibratedScheduler(MultistepScheduler):
    """Follows one checkpoint's ODE paths in a few calls. `ddim_ext.calibrate` makes one.

    Args:
        calibrations: for each step count, its `timesteps`, its packed `updates`, and its entries in `report`.
        sample_shape: the shape that it was fitted for.
        fingerprints: identify the weights that it was fitted to. With none, it takes any network.
        network: that network's options, its precision and the fingerprint of its weights' signs.
        base_model: the Hub id of those weights, if they have one.
        guidance_scale: the pipeline's, when it was fitted.
        **options: the model and the clipping, as in `ConfiguredScheduler`.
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
        network: Mapping[str, Any] | None = None,
        base_model: str | None = None,
        guidance_scale: float | None = None,
        **options: Any,
    ) -> None:
        if not calibrations:
            raise ValueError(f"this config holds no calibration; run {_HOW.format('N')}")
        if not (
            isinstance(calibrations, Mapping) and all(isinstance(v, Sequence) for v in (sample_shape, fingerprints))
        ):
            raise ValueError("calibrations must be a mapping, and sample_shape and fingerprints must be lists")
        fitted = {"calibrations": dict(calibrations), "sample_shape": list(sample_shape)}
        bound = {
            "fingerprints": list(fingerprints),
            "network": network,
            "base_model": base_model,
            "guidance_scale": guidance_scale,
        }
        super().__init__(fitted | bound, **options)

    def _check_options(self, family: Family) -> None:
        super()._check_options(family)
        shape, self._fits = self.config.sample_shape, {}
        try:
            check_shape(shape)
            checks.number("guidance_scale", self.config.guidance_scale or 0, -math.inf)
            binding.check_description(self.config.network)
            for steps, entry in self.config.calibrations.items():
                colours, updates = _unpack_updates(entry["updates"], int(steps), shape)
                grid = self._given_grid(family, int(steps), entry["timesteps"], None)
                self._fits[int(steps)] = grid, Basis.of(colours, shape), updates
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
        """For each step count, errors on noises that were not fitted.

        They are this scheduler's, the default ODE solver's, and the best stock scheduler's at as many calls
        and at twice as many. Stock's are None where the budget had no room for them.
        """
        entries = {steps: self.config.calibrations[str(steps)] for steps in self.step_counts}
        return [{"calls": steps} | {key: each.get(key) for key in _REPORTED} for steps, each in entries.items()]

    def _choose_plan(self, family: Family, count: Any, timesteps: Any, sigmas: Any, mu: float | None) -> Plan:
        # Many flow pipelines pass their usual `sigmas` unasked, and those only count the steps.
        if isinstance(family, Flow) and sigmas and sigmas[0] == 1:
            count, sigmas = len(sigmas) - (sigmas[-1] == 0), None
        if timesteps is not None or sigmas is not None:
            raise ValueError(
                "a calibration has its own grid; for other timesteps or sigmas, use ProbabilityFlowScheduler"
            )
        if count not in self._fits:
            raise ValueError(
                f"this scheduler is calibrated for num_inference_steps in {self.step_counts}; "
                f"for {count}, run {_HOW.format(count)}"
            )
        return self._build_plan(family, self._fits[count][0], from_noise=True)

    def _build_plan(self, family: Family, grid: Tensor, from_noise: bool) -> Plan:
        tuning = family.tuning(self.config.bounded_data)
        return CalibratedPlan(family, grid, self._clipping(), tuning, *self._fits[len(grid)][1:])

    def for_guidance(self, scale: float) -> BaseScheduler:
        """This scheduler at the guidance that it was fitted for. At another, the default solver."""
        if scale == (1 if self.config.guidance_scale is None else self.config.guidance_scale):
            return self
        return self.derived(ProbabilityFlowScheduler.default_for)

    def make_plan(
        self,
        num_inference_steps: int | None = None,
        timesteps: Levels | None = None,
        sigmas: Levels | None = None,
        mu: float | None = None,
    ) -> Plan:
        plan = super().make_plan(num_inference_steps, timesteps, sigmas, mu)
        binding.require_same_schedule(self.config, self.family)
        pipe, scale = (None, None) if torch.compiler.is_compiling() else binding.calling_pipeline(self)
        if hasattr(pipe, "checked_network"):  # our own pipeline has seen to both
            return plan
        if isinstance(network := binding.network_of(pipe), torch.nn.Module):
            binding.require_bound(self.config, network)
        if scale is None or self.config.guidance_scale is None or (chosen := self.for_guidance(scale)) is self:
            return plan
        return chosen.make_plan(len(plan), mu=mu)

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            raise ValueError(_FROM_NOISE)
        super().set_begin_index(0)

    def _first_index(self, plan: Plan, timestep: Timestep, sample: Tensor) -> int:
        if host_value(timestep) is not None and super()._first_index(plan, timestep, sample):
            raise ValueError(_FROM_NOISE)
        return 0
