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
from ddim_ext.runtime.devices import is_out_of_memory
from ddim_ext.runtime.fallback import is_eager, require_agreement, warn_of
from ddim_ext.runtime.precision import DTYPES, choose_dtype, exact_float32, tolerance_of
from ddim_ext.runtime.staleness import Signature
from ddim_ext.runtime.trial import faithful_twin
from ddim_ext.runtime.twin import can_be_tuned, tuned_twin

Fact = TypeVar("Fact")


class Network:
    """Calls a model with full precision in and out, whatever it uses inside."""

    def __init__(
        self,
        model: Any,
        precision: str = "auto",
        num_timesteps: int = 1000,
        *,
        replays: bool = True,
        compiles: bool = True,
    ) -> None:
        checks.one_of("precision", precision, ("auto", *DTYPES))
        self.model, self.precision, self.device = model, precision, model.device
        self._signature, self.dtype = Signature(model), model.dtype
        self._twin: Any = self._make_twin(num_timesteps) if can_be_tuned(model) else None
        is_free = self.is_tuned and not is_eager()
        self._may_compile = compiles and is_free
        self._may_replay = replays and is_free and self.device.type in graphs.GRAPH_DEVICES and not _reads_host(model)
        self.graphs = graphs.Graphs(self.device, tolerance_of(self.dtype) / 2)
        self._weak_self: Any = weakref.proxy(self)  # for the graphs, whose memory a reference cycle would hold
        self._compiled: Any = None
        self._compiled_shape: torch.Size | None = None
        self._facts: dict[Hashable, Any] = {}
        self.expect(0)

    def _make_twin(self, num_timesteps: int) -> Any:
        dtype = choose_dtype(self.model, self.precision)
        try:
            twin = faithful_twin(self.model, dtype, num_timesteps)
        except Exception as error:
            warn_of("the network's tuned twin", error)
            return None
        self.dtype = dtype
        return twin

    @property
    def is_tuned(self) -> bool:
        """If not, the model itself runs."""
        return self._twin is not None

    @property
    def is_compiled(self) -> bool:
        return self._compiled_shape is not None

    def is_current(self) -> bool:
        """Whether this still stands for its model, which may have been trained, edited or moved."""
        return Signature(self.model).matches(self._signature)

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
            self.compile(*inputs)
        if self.can_replay:
            return self._replayed_call(*inputs)
        with workload.timer(sample.shape).timing() if workload.is_timing else nullcontext():
            return self._forward(*inputs)

    @property
    def can_replay(self) -> bool:
        """Whether calls may go into a CUDA graph, which would skip timing and compiling."""
        is_settled = not self._workload.is_timing and not self._repays_compiling()
        return self._may_replay and not self.graphs.has_failed and is_settled

    def replay(self, name: Hashable, loop: Callable[..., Tensor], calls: int, start: Tensor, *others: Any) -> Tensor:
        """`loop(network, start, *others)`, which calls the network `calls` times, as one CUDA graph."""
        self._workload.add(start.shape, calls)
        return self.graphs.run(name, partial(loop, partial(Network._replayed_call, self._weak_self)), start, *others)

    def _replayed_call(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        forward = partial(Network._forward, self._weak_self)
        return self.graphs.run("call", forward, sample, timestep.expand(len(sample)), class_labels)

    def _forward(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None) -> Tensor:
        if sample.shape == self._compiled_shape:
            try:
                return _run(self._compiled, sample, timesteps, class_labels)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._compiled_shape = None
                warn_of("compilation", error)
        return _run(self._twin, sample, timesteps, class_labels)

    def _repays_compiling(self) -> bool:
        return self._may_compile and self._workload.repays_compiling

    def compile(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None = None) -> None:
        """Compile for this batch shape alone. Any other, such as a short last batch, runs eagerly."""
        self.graphs.clear()
        expected = _run(self._twin, sample, timesteps, class_labels)
        self._may_compile = False
        try:
            twin = tuned_twin(self.model, self.dtype, prepack=False)
            if self.dtype != torch.float32:
                twin.conv_out = self._twin.conv_out  # whose bias holds the correction for drift
            self._compiled = compiled(twin, freezing=not sample.is_cuda)
            require_agreement(_run(self._compiled, sample, timesteps, class_labels), expected, tolerance_of(self.dtype))
            self._compiled_shape = sample.shape
        except Exception as error:
            self._compiled = None
            warn_of("compilation", error)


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


def _reads_host(model: Any) -> bool:
    """NCSN++'s blocks copy a filter to the device at each call, which no graph can record."""
    return any("Skip" in type(block).__name__ for block in (*model.down_blocks, *model.up_blocks))
