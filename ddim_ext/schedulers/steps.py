"""Step counts, for a scheduler of ours or of stock's."""

from typing import Any

from ddim_ext import checks
from ddim_ext.schedulers.base import BaseScheduler

DEFAULT_STEPS = 20


def has_plan(scheduler: Any) -> bool:
    """A user's subclass, or a scheduler whose `step` was replaced, must be run through that `step`."""
    return type(scheduler).__module__ == "ddim_ext" and "step" not in vars(scheduler)


def step_count(scheduler: Any, requested: int | None) -> int:
    """The requested steps once checked, or else the scheduler's own."""
    most = scheduler.family.max_steps if isinstance(scheduler, BaseScheduler) else scheduler.config.num_train_timesteps
    if requested is None:
        requested = getattr(scheduler, "default_steps", None) or min(DEFAULT_STEPS, most)
    checks.whole_number("num_inference_steps", requested, 1, most)
    return requested


def call_count(scheduler: Any, steps: int) -> int:
    """Network calls for one image, which exceed the steps for solvers such as Heun."""
    # A pipeline passes `mu`, on which the count does not depend.
    scheduler.set_timesteps(steps, **{"mu": 1.0} if scheduler.config.get("use_dynamic_shifting") else {})
    return len(scheduler.timesteps)
