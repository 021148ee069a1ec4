"""CUDA graphs: work whose shapes repeat is recorded once, and then costs the host one launch."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Work = Callable[..., Tensor]

GRAPH_DEVICES = ("cuda",)
_KEPT = 8


@dataclass
class _Recording:
    work: Work  # keeps alive every tensor whose address the graph holds
    graph: Any = None
    inputs: tuple[Tensor | None, ...] = ()
    output: Any = None


class Graphs:
    """One network's recordings. They share their memory, so each output is copied out before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_recording = device, False
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._stream: Any = None
        self._lock = threading.RLock()  # threads would overwrite each other's inputs and outputs

    def clear(self) -> None:
        with self._lock:
            self._recordings.clear()

    def run(self, name: Hashable, work: Work, *inputs: Tensor | None) -> Tensor:
        """`work(*inputs)`. The first `work` of a name stands for all later ones, and must stay off the host.

        It runs plainly the first time that its shapes come, which also warms it up, and is recorded the second.
        """
        with self._lock:
            if self._is_recording:
                return work(*inputs)
            try:
                return self._run(name, work, inputs)
            except torch.OutOfMemoryError:
                self.clear()  # a smaller batch may follow, and cannot use the memory that graphs hold
                raise

    def _run(self, name: Hashable, work: Work, inputs: tuple[Tensor | None, ...]) -> Tensor:
        key = name, *(None if each is None else (each.shape, each.dtype) for each in inputs)
        recording = self._recordings.get(key)
        if recording is None:
            output = work(*inputs)
            self._recordings[key] = _Recording(work)
            if len(self._recordings) > _KEPT:
                self._recordings.popitem(last=False)
            return output
        self._recordings.move_to_end(key)
        with torch.inference_mode():  # the one mode that may write to buffers made in any mode
            if recording.graph is None:
                self._record(recording, inputs)
            for buffer, given in zip(recording.inputs, inputs, strict=True):
                if buffer is not None and given is not None:
                    buffer.copy_(given)
            recording.graph.replay()
        return recording.output.clone()

    def _record(self, recording: _Recording, inputs: tuple[Tensor | None, ...]) -> None:
        recording.inputs = tuple(None if each is None else each.clone() for each in inputs)
        self._is_recording = True
        try:
            recording.graph, recording.output = self._capture(lambda: recording.work(*recording.inputs))
        finally:
            self._is_recording = False

    def _capture(self, work: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        pool = next((each.graph.pool() for each in self._recordings.values() if each.graph is not None), None)
        with torch.cuda.device(self._device):
            graph, self._stream = torch.cuda.CUDAGraph(), self._stream or torch.cuda.Stream()
            # Other threads copy finished images and pin batches meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                return graph, work()
