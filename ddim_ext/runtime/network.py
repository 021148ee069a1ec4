"""A `UNet2DModel` on the tuned path: its twin, compiled and replayed where that pays."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.tensors import to_device_async, without_autocast
from ddim_ext.runtime.compiling import compiled
from ddim_ext.runtime.fallback import warn_of
from ddim_ext.runtime.fast_path import FastPath
from ddim_ext.runtime.precision import DTYPES, dtypes_to_try, exact_float32
from ddim_ext.runtime.staleness import Signature
from ddim_ext.runtime.streams import in_streams
from ddim_ext.runtime.trial import faithful_twin
from ddim_ext.runtime.twin import can_be_tuned, tuned_twin


class Network:
    """Calls a model with full precision in and out, whatever it uses inside."""

    def __init__(self, model: Any, precision: str = "auto", num_timesteps: int = 1000) -> None:
        checks.one_of("precision", precision, ("auto", *DTYPES))
        self.model, self.precision, self.device, self.dtype = model, precision, model.device, model.dtype
        self._signature = Signature(model)
        self._facts: dict[Hashable, Any] = {}
        self.path = self._tuned_path(num_timesteps) if can_be_tuned(model) else None

    def _tuned_path(self, num_timesteps: int) -> FastPath | None:
        model, dtypes = self.model, dtypes_to_try(self.model, self.precision)
        try:
            twin, dtype = faithful_twin(model, dtypes, num_timesteps)
        except Exception as error:
            warn_of("the network's tuned twin", error)
            return None
        self.dtype = dtype
        run = partial(_run_in_streams if self.device.type == "cpu" else _run, twin)
        path = FastPath(run, partial(_compiled, model, twin, dtype), self.device, dtype)
        path.may_compile &= dtype != torch.int8  # which is faster as it is than half precision compiled
        # NCSN++'s blocks copy a filter to the device at each call, which no graph can record.
        path.may_replay &= not any("Skip" in type(block).__name__ for block in (*model.down_blocks, *model.up_blocks))
        return path

    @property
    def is_tuned(self) -> bool:
        """If not, the model itself runs."""
        return self.path is not None

    def is_current(self) -> bool:
        """Whether this still stands for its model, which may have been trained, edited or moved."""
        return Signature(self.model).matches(self._signature)

    def fact[Fact](self, name: Hashable, find: Callable[[], Fact]) -> Fact:
        """Something about these weights, found once."""
        if name not in self._facts:
            self._facts[name] = find()
        return self._facts[name]

    def expect(self, image_calls: int) -> None:
        if self.path is not None:
            self.path.expect(image_calls)

    def __call__(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        if self.path is not None:
            return call_unet(self.path, sample, timestep, class_labels)
        conditions = {} if class_labels is None else {"class_labels": to_device_async(class_labels, sample.device)}
        return self.model(sample.to(self.dtype), timestep, **conditions).sample.to(sample.dtype)


def call_unet(
    function: Callable[..., Tensor], sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None
) -> Tensor:
    """With every input on the sample's device, and a timestep for each sample."""
    labels = None if class_labels is None else to_device_async(class_labels, sample.device)
    return function(sample, to_device_async(timestep, sample.device).expand(len(sample)), labels)


def _compiled(model: Any, eager: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
    twin = tuned_twin(model, dtype, prepack=False)
    if dtype != torch.float32:
        twin.conv_out.layer.bias = eager.conv_out.layer.bias  # which holds the correction for drift
    return partial(_run, compiled(twin, freezing=model.device.type != "cuda"))


def _run_in_streams(twin: Any, sample: Tensor, *conditions: Tensor | None) -> Tensor:
    values = twin.config.block_out_channels[0] * sample.shape[2:].numel()
    return in_streams(partial(_run, twin), values, sample, *conditions)


def _run(twin: Any, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None) -> Tensor:
    with torch.inference_mode(), exact_float32(sample.is_cuda), without_autocast(sample):
        # Fresh copies look alike to the compiler wherever they came from, so it never recompiles inside a graph.
        inputs = sample.to(torch.float32, memory_format=torch.channels_last, copy=True)
        conditions = [
            None if each is None else each.clone(memory_format=torch.contiguous_format)
            for each in (timesteps, class_labels)
        ]
        output = twin(inputs, *conditions).sample
    return output.to(sample.dtype, memory_format=torch.contiguous_format, copy=True)
