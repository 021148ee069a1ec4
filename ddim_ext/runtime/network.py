"""A model on the tuned path: its twin, compiled and replayed where that pays."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.tensors import to_device_async, without_autocast
from ddim_ext.runtime import graphs
from ddim_ext.runtime.compiling import Workload, compiled
from ddim_ext.runtime.precision import DTYPES, choose_dtype, exact_float32
from ddim_ext.runtime.staleness import signature_of
from ddim_ext.runtime.twin import can_prepack, remove_drift, tuned_twin

Fact = TypeVar("Fact")


class Network:
    """Calls a model with full precision in and out, whatever it uses inside."""

    def __init__(self, model: Any, precision: str = "auto", num_timesteps: int = 1000) -> None:
        checks.one_of("precision", precision, ("auto", *DTYPES))
        self.model, self.precision, self.device = model, precision, model.device
        self._signature = signature_of(model)
        self.is_tuned = self._signature.can_be_tuned
        self.dtype = choose_dtype(model, precision) if self.is_tuned else model.dtype
        self._eager = tuned_twin(model, self.dtype, can_prepack(self.device, self.dtype)) if self.is_tuned else model
        is_unobserved = self.is_tuned and not self._signature.hooks  # hooks would see a probe, and miss a replay
        if is_unobserved and self.dtype.itemsize < model.dtype.itemsize == 4:
            with exact_float32(self.device.type == "cuda"), without_autocast(self._eager.conv_out.bias):
                remove_drift(self._eager, model, num_timesteps)
        self._may_replay = is_unobserved and self.device.type in graphs.GRAPH_DEVICES
        self._graphs = graphs.Graphs(self.device)
        self._weak_self: Any = weakref.proxy(self)  # for the graphs, whose memory a reference cycle would hold
        self._compiled: Any = None
        self._compiled_shape: torch.Size | None = None
        self._facts: dict[Hashable, Any] = {}
        self.expect(0)

    def is_current(self) -> bool:
        """Whether this still stands for its model, whose weights may have been trained, swapped or moved."""
        return signature_of(self.model) == self._signature

    def fact(self, name: Hashable, find: Callable[[], Fact]) -> Fact:
        """Something about these weights, found once."""
        if name not in self._facts:
            self._facts[name] = find()
        return self._facts[name]

    def expect(self, image_calls: int) -> None:
        """Announce a job of this many single-image calls, so that a long one is compiled early."""
        self._workload = Workload(self.device, image_calls)

    def __call__(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        if class_labels is not None:
            class_labels = to_device_async(class_labels, sample.device)
        if not self.is_tuned:
            conditions = {} if class_labels is None else {"class_labels": class_labels}
            return self.model(sample.to(self.dtype), timestep, **conditions).sample.to(sample.dtype)
        inputs, workload = (
            (sample, to_device_async(timestep, sample.device).expand(len(sample)), class_labels),
            self._workload,
        )
        workload.add(sample.shape)
        if self._repays_compiling() and sample.shape == workload.main_shape:
            self._compile(sample)
        if self.can_replay:
            return self._replayed_call(*inputs)
        with workload.timer(sample.shape).timing() if workload.is_timing else nullcontext():
            return self._forward(*inputs)

    @property
    def can_replay(self) -> bool:
        """Whether calls may go into a CUDA graph, which would skip hooks, timing and compiling."""
        return self._may_replay and not self._workload.is_timing and not self._repays_compiling()

    def replay(self, name: Hashable, loop: Callable[..., Tensor], calls: int, start: Tensor, *others: Any) -> Tensor:
        """`loop(network, start, *others)`, which calls the network `calls` times, as one CUDA graph."""
        self._workload.add(start.shape, calls)
        return self._graphs.run(name, partial(loop, partial(Network._replayed_call, self._weak_self)), start, *others)

    def _replayed_call(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        forward = partial(Network._forward, self._weak_self)
        return self._graphs.run("call", forward, sample, timestep.expand(len(sample)), class_labels)

    def _forward(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None) -> Tensor:
        network = self._compiled if sample.shape == self._compiled_shape else self._eager
        with torch.inference_mode(), exact_float32(sample.is_cuda), without_autocast(sample):
            # Fresh copies look alike to the compiler wherever they came from, so it never recompiles inside a graph.
            inputs = sample.to(torch.float32, memory_format=torch.channels_last, copy=True)
            conditions = [
                None if each is None else each.clone(memory_format=torch.contiguous_format)
                for each in (timesteps, class_labels)
            ]
            output = network(inputs, *conditions).sample
        return output.to(sample.dtype, memory_format=torch.contiguous_format, copy=True)

    def _repays_compiling(self) -> bool:
        return self._compiled_shape is None and self._workload.repays_compiling

    def _compile(self, sample: Tensor) -> None:
        """Compile for this batch shape alone. Any other, such as a short last batch, runs eagerly."""
        self._graphs.clear()
        twin = tuned_twin(self.model, self.dtype, prepack=False)
        twin.conv_out = self._eager.conv_out
        self._compiled = compiled(twin, freezing=not sample.is_cuda)
        self._compiled_shape = sample.shape
