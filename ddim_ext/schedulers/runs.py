"""Where a scheduler's run stands. diffusers keeps that in the scheduler, so each thread gets its own there."""

import itertools
import threading
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from ddim_ext.core.plans import Plan, Step


class Choice(NamedTuple):
    """What `set_timesteps` chose."""

    plan: Plan | None
    """The one that `step` follows."""
    timesteps: Tensor
    sigmas: Tensor
    init_noise_sigma: float
    num_inference_steps: int | None = None
    mu: float | None = None
    is_tuned: bool = False
    moved_timestep: float | None = None
    """Where a run from a noised picture would have begun, before its grid moved."""


class Run(NamedTuple):
    choice: Choice
    begin: int | Tensor | None = None
    calls: int = 0
    last: Step | None = None


class _Owner:
    pass


_PREFIX = "_run_of_thread_"
_numbers = itertools.count()
_living: weakref.WeakValueDictionary[str, _Owner] = weakref.WeakValueDictionary()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.attribute = f"{_PREFIX}{next(_numbers)}"
        self.owner = _living[self.attribute] = _Owner()


_THREAD = _ThisThread()


class RunPerThread:
    """A thread that never chose a grid goes on with the latest run, as with a stock scheduler.

    Runs are immutable attributes, because some pipelines save and restore a scheduler's `__dict__`.
    """

    _latest_run: Run

    @property
    def _run(self) -> Run:
        return getattr(self, _THREAD.attribute, None) or self._latest_run

    def _keep(self, run: Run) -> None:
        if getattr(self, _THREAD.attribute, None) is not None:
            setattr(self, _THREAD.attribute, run)
        self._latest_run = run

    def _start(self, choice: Choice) -> None:
        for name in list(vars(self)):
            if name.startswith(_PREFIX) and name not in _living:
                vars(self).pop(name, None)
        self._latest_run = vars(self)[_THREAD.attribute] = Run(choice)


def chosen(field: str) -> Any:
    """A field of this thread's `Choice`, as the attribute that stock schedulers have."""

    def assign(self: RunPerThread, value: Any) -> None:
        self._keep(self._run._replace(choice=self._run.choice._replace(**{field: value})))

    return property(lambda self: getattr(self._run.choice, field), assign)
