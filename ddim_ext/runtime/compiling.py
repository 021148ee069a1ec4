"""Compiling a network, once the work ahead is expected to repay it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

# Compiling takes about a minute. These are the shortest jobs, in seconds, that it is expected to repay.
_BREAK_EVEN = {"cpu": 3600.0, "cuda": 150.0}
_TIMED_PASSES = 4


class PassTimer:
    """Times the first few passes of some work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: list[float] = []

    @property
    def is_timing(self) -> bool:
        return len(self._seconds) < _TIMED_PASSES

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._seconds.append(time.perf_counter() - started)

    def repays_compiling(self, passes_ahead: float) -> bool:
        break_even = _BREAK_EVEN.get(self._device.type, float("inf"))
        return not self.is_timing and passes_ahead * min(self._seconds) > break_even


class Workload:
    """The calls that a network has made and is expected to make, counted in single images."""

    def __init__(self, device: torch.device, expected: int = 0) -> None:
        self._device, self._expected = device, expected
        self._done: Counter[torch.Size] = Counter()
        self._timers: dict[torch.Size, PassTimer] = {}
        self.main_shape = torch.Size()
        """The batch shape that most of the work has had. It alone is compiled."""

    def add(self, shape: torch.Size, calls: int = 1) -> None:
        self._done[shape] += calls * shape[0]
        if self._done[shape] > self._done[self.main_shape]:
            self.main_shape = shape

    def timer(self, shape: torch.Size) -> PassTimer:
        return self._timers.get(shape) or self._timers.setdefault(shape, PassTimer(self._device))

    @property
    def is_timing(self) -> bool:
        return self.timer(self.main_shape).is_timing

    @property
    def repays_compiling(self) -> bool:
        # With no job announced, the best guess is that as much work lies ahead as behind.
        ahead = self._expected - self._done.total() if self._expected else self._done.total()
        return not self.is_timing and self.timer(self.main_shape).repays_compiling(ahead / self.main_shape[0])


def compiled(model: Callable[..., Any], freezing: bool = False) -> Callable[..., Any]:
    """`torch.compile`, with every failure put off until a call, where the caller has the plain model to turn to."""
    compile_once = cache(lambda: torch.compile(model, dynamic=False, options={"freezing": freezing}))
    return lambda *inputs, **named: compile_once()(*inputs, **named)
