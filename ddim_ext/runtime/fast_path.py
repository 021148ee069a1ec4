"""A function of tensors that is compiled once that pays, and replayed as a CUDA graph once its shapes repeat."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddim_ext.runtime import graphs
from ddim_ext.runtime.compiling import Workload
from ddim_ext.runtime.devices import is_out_of_memory
from ddim_ext.runtime.fallback import is_eager, require_agreement, warn_of
from ddim_ext.runtime.graphs import Work
from ddim_ext.runtime.precision import tolerance_of


class FastPath:
    """The first input of `eager` is the batch of samples. `make_compiled` gives a compiled function like it."""

    def __init__(
        self, eager: Work, make_compiled: Callable[[], Work], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._eager, self._make_compiled, self._device, self._tolerance = (
            eager,
            make_compiled,
            device,
            tolerance_of(dtype),
        )
        self.may_compile = not is_eager()
        self.may_replay = not is_eager() and device.type in graphs.GRAPH_DEVICES
        self.graphs = graphs.Graphs(device, self._tolerance / 2)
        self._weak_self: Any = weakref.proxy(self)  # for the graphs, whose memory a reference cycle would hold
        self._compiled: Any = None
        self.compiled_shape: torch.Size | None = None
        self.expect(0)

    def expect(self, image_calls: int) -> None:
        """Announce a job of this many single-image calls, so that a long one is compiled early."""
        self._workload = Workload(self._device, image_calls)

    def __call__(self, sample: Tensor, *others: Tensor | None) -> Tensor:
        workload = self._workload
        workload.add(sample.shape)
        if self._repays_compiling() and sample.shape == workload.main_shape:
            self.compile(sample, *others)
        if self.can_replay:
            return self._replayed_call(sample, *others)
        with workload.timer(sample.shape).timing() if workload.is_timing else nullcontext():
            return self._forward(sample, *others)

    @property
    def can_replay(self) -> bool:
        """Whether calls may go into a CUDA graph, which would skip timing and compiling."""
        if not self.may_replay or self.graphs.has_failed:
            return False
        return not self._workload.is_timing and not self._repays_compiling()

    def replay(self, name: Hashable, loop: Work, calls: int, shape: torch.Size, *inputs: Tensor | None) -> Tensor:
        """`loop(function, *inputs)`, which makes so many `calls` on samples of this `shape`, as one CUDA graph."""
        self._workload.add(shape, calls)
        return self.graphs.run(name, partial(loop, partial(FastPath._replayed_call, self._weak_self)), *inputs)

    def _replayed_call(self, *inputs: Tensor | None) -> Tensor:
        return self.graphs.run("call", partial(FastPath._forward, self._weak_self), *inputs)

    def _forward(self, sample: Tensor, *others: Tensor | None) -> Tensor:
        if sample.shape == self.compiled_shape:
            try:
                return self._compiled(sample, *others)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.compiled_shape = None
                warn_of("compilation", error)
        return self._eager(sample, *others)

    def _repays_compiling(self) -> bool:
        return self.may_compile and self._workload.repays_compiling

    def compile(self, sample: Tensor, *others: Tensor | None) -> None:
        """Compile for this batch shape alone. Any other, such as a short last batch, runs eagerly."""
        self.graphs.clear()
        expected = self._eager(sample, *others)
        self.may_compile = False
        try:
            function = self._make_compiled()
            require_agreement(function(sample, *others), expected, self._tolerance)
            self._compiled, self.compiled_shape = function, sample.shape
        except Exception as error:
            warn_of("compilation", error)
