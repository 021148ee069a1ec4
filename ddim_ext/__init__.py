"""The most image quality from the fewest network calls, for diffusers checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `ddim-ext --help` does not wait for torch.
_HOMES = {
    "CalibratedScheduler": "ddim_ext.calibration.scheduler",
    "GeneralizedDDIMPipeline": "ddim_ext.pipeline",
    "GeneralizedDDIMScheduler": "ddim_ext.schedulers.generalized_ddim",
    "ProbabilityFlowScheduler": "ddim_ext.schedulers.probability_flow",
    "calibrate": "ddim_ext.calibration.calibrator",
    "edit": "ddim_ext.commands.edit",
    "export": "ddim_ext.commands.export",
    "LatentPipeline": "ddim_ext.pipeline",
    "evaluate": "ddim_ext.commands.evaluate",
    "interpolate": "ddim_ext.commands.interpolate",
    "invert": "ddim_ext.commands.invert",
    "likelihood": "ddim_ext.commands.likelihood",
    "sample": "ddim_ext.commands.sample",
    "sweep": "ddim_ext.commands.sweep",
    "distill": "ddim_ext.commands.distill",
    "doctor": "ddim_ext.commands.doctor",
    "push": "ddim_ext.commands.push",
    "train": "ddim_ext.commands.train",
    # diffusers looks for this name in the module that `model_index.json` gives for a scheduler.
    "SchedulerMixin": "diffusers",
}
__all__ = [name for name in _HOMES if name != "SchedulerMixin"]

if TYPE_CHECKING:
    from ddim_ext.calibration.calibrator import calibrate as calibrate
    from ddim_ext.calibration.scheduler import CalibratedScheduler as CalibratedScheduler
    from ddim_ext.commands.distill import distill as distill
    from ddim_ext.commands.doctor import doctor as doctor
    from ddim_ext.commands.edit import edit as edit
    from ddim_ext.commands.evaluate import evaluate as evaluate
    from ddim_ext.commands.export import export as export
    from ddim_ext.commands.interpolate import interpolate as interpolate
    from ddim_ext.commands.invert import invert as invert
    from ddim_ext.commands.likelihood import likelihood as likelihood
    from ddim_ext.commands.push import push as push
    from ddim_ext.commands.sample import sample as sample
    from ddim_ext.commands.sweep import sweep as sweep
    from ddim_ext.commands.train import train as train
    from ddim_ext.pipeline import GeneralizedDDIMPipeline as GeneralizedDDIMPipeline
    from ddim_ext.pipeline import LatentPipeline as LatentPipeline
    from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler as GeneralizedDDIMScheduler
    from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler as ProbabilityFlowScheduler


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
