"""CUDA graphs: work whose shapes repeat is recorded once, and then costs the host one launch."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddim_ext.runtime.devices import is_out_of_memory
from ddim_ext.runtime.fallback import require_agreement, warn_of

type Work = Callable[..., Tensor]
type Inputs = tuple[Tensor | None, ...]

GRAPH_DEVICES = ("cuda",)
_KEPT = 8
_IDLE_RUNS = 4000  # after which a graph gives up its place. Sooner, and shapes that take turns would record for ever.
_SEEN = 64


@dataclass
class _Recording:
    work: Work  # keeps alive every tensor whose address the graph holds
    graph: Any
    inputs: Inputs
    output: Tensor
    last_run: int = 0

    def replay(self, inputs: Inputs) -> Tensor:
        with torch.no_grad():
            for buffer, given in zip(self.inputs, inputs, strict=True):
                if buffer is not None and given is not None:
                    buffer.copy_(given)
        with torch.inference_mode():  # the one mode that may write to tensors made in any mode
            self.graph.replay()
        return self.output.clone()


class Graphs:
    """One network's recordings. They share their memory, so each output is copied out before another runs.

    After one that fails, or is further than `tolerance` from the plain result, all work runs plainly.
    """

    def __init__(self, device: torch.device, tolerance: float) -> None:
        self._device, self._tolerance = device, tolerance
        self._is_recording = self.has_failed = False
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._runs = 0
        self._stream: Any = None
        self._lock = threading.RLock()  # threads would overwrite each other's inputs and outputs

    def __len__(self) -> int:
        return len(self._recordings)

    def clear(self) -> None:
        with self._lock:
            self._recordings.clear()
            self._seen.clear()

    def run(self, name: Hashable, work: Work, *inputs: Tensor | None) -> Tensor:
        """`work(*inputs)`. One `work` stands for all of its name, and must stay off the host.

        It runs plainly the first time that its shapes come, which also warms it up, and is recorded the second.
        """
        with self._lock:
            if self._is_recording or self.has_failed:
                return work(*inputs)
            try:
                return self._run(name, work, inputs)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    self.clear()  # a smaller batch may follow, and cannot use the memory that graphs hold
                raise

    def _run(self, name: Hashable, work: Work, inputs: Inputs) -> Tensor:
        key = name, *(None if each is None else (each.shape, each.dtype) for each in inputs)
        self._runs += 1
        if recording := self._recordings.get(key):
            recording.last_run = self._runs
            return recording.replay(inputs)
        expected = work(*inputs)
        if key not in self._seen:
            self._seen = {key} if len(self._seen) >= _SEEN else self._seen | {key}
        elif not self.has_failed and self._make_room():
            try:
                recording = self._record(work, inputs)
                require_agreement(recording.replay(inputs), expected, self._tolerance)
                self._recordings[key] = recording
            except Exception as error:
                self.has_failed = True
                self.clear()
                warn_of("CUDA graphs", error)
        return expected

    def _make_room(self) -> bool:
        if len(self._recordings) >= _KEPT:
            idlest = min(self._recordings, key=lambda key: self._recordings[key].last_run)
            if self._runs - self._recordings[idlest].last_run > _IDLE_RUNS:
                del self._recordings[idlest]
        return len(self._recordings) < _KEPT

    def _record(self, work: Work, inputs: Inputs) -> _Recording:
        # A capture in inference mode leaves the generator with tensors that break the user's own later captures.
        with torch.inference_mode(False), torch.no_grad():
            # Blank, so that a graph which holds on to these values cannot pass its first replay.
            buffers = tuple(None if each is None else torch.zeros_like(each) for each in inputs)
            self._is_recording = True
            try:
                graph, output = self._capture(lambda: work(*buffers))
            finally:
                self._is_recording = False
        return _Recording(work, graph, buffers, output, self._runs)

    def _capture(self, work: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        cuda = torch.cuda
        with cuda.device(self._device):
            pool = next((each.graph.pool() for each in self._recordings.values()), None) or cuda.graph_pool_handle()
            graph, self._stream = cuda.CUDAGraph(), self._stream or cuda.Stream()
            stream, generator = cuda.current_stream(), cuda.default_generators[cuda.current_device()]
            randomness = generator.clone_state()
            try:
                # Other threads copy finished images and pin batches meanwhile.
                with cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    return graph, work()
            except BaseException:
                # A capture that ends badly leaves its stream current, and the generator and the allocator capturing.
                cuda.set_stream(stream)
                generator.graphsafe_set_state(randomness)
                with suppress(AttributeError, RuntimeError):  # later versions of torch have done this already
                    torch._C._cuda_endAllocateToPool(cuda.current_device(), pool)
                raise
