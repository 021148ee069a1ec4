"""The most image quality from the fewest network calls, for diffusers checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `ddim-ext --help` does not wait for torch.
_HOMES = {
    "CalibratedScheduler": "ddim_ext.schedulers.calibrated",
    "GeneralizedDDIMPipeline": "ddim_ext.pipeline",
    "GeneralizedDDIMScheduler": "ddim_ext.schedulers.generalized_ddim",
    "ProbabilityFlowScheduler": "ddim_ext.schedulers.probability_flow",
    "calibrate": "ddim_ext.jobs.calibration.calibrator",
    "evaluate": "ddim_ext.jobs.evaluate",
    "interpolate": "ddim_ext.jobs.interpolate",
    "invert": "ddim_ext.jobs.invert",
    "likelihood": "ddim_ext.jobs.likelihood",
    "sample": "ddim_ext.jobs.sample",
    "sweep": "ddim_ext.jobs.sweep",
    "distill": "ddim_ext.jobs.distill",
    "push": "ddim_ext.jobs.push",
    "train": "ddim_ext.jobs.train",
    # diffusers looks for this name in the module that `model_index.json` gives for a scheduler.
    "SchedulerMixin": "diffusers",
}
__all__ = [name for name in _HOMES if name != "SchedulerMixin"]

if TYPE_CHECKING:
    from ddim_ext.jobs.calibration.calibrator import calibrate as calibrate
    from ddim_ext.jobs.distill import distill as distill
    from ddim_ext.jobs.evaluate import evaluate as evaluate
    from ddim_ext.jobs.interpolate import interpolate as interpolate
    from ddim_ext.jobs.invert import invert as invert
    from ddim_ext.jobs.likelihood import likelihood as likelihood
    from ddim_ext.jobs.push import push as push
    from ddim_ext.jobs.sample import sample as sample
    from ddim_ext.jobs.sweep import sweep as sweep
    from ddim_ext.jobs.train import train as train
    from ddim_ext.pipeline import GeneralizedDDIMPipeline as GeneralizedDDIMPipeline
    from ddim_ext.schedulers.calibrated import CalibratedScheduler as CalibratedScheduler
    from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler as GeneralizedDDIMScheduler
    from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler as ProbabilityFlowScheduler


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
