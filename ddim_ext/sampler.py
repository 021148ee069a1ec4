"""A pipeline set up from a job's options, which makes any image of a seed by its index."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.metrics import require_converged
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.core.solvers import LAST_KNEE
from ddim_ext.io.storage import Stored, cached_tensors
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.identity import model_identity
from ddim_ext.options import RuntimeOptions, SamplerOptions
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.runtime.devices import default_batch_size, in_fitting_batches
from ddim_ext.runtime.processes import Processes
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.config import is_a_students
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import call_count, step_count
from ddim_ext.specs import checkpoint_named, model_config_of, named_scheduler, saved_scheduler, scheduler_in

Result = TypeVar("Result")

CONVERGED_STEPS = 100
_CHECK_FILE = "converged-check.safetensors"
_CHECKED_IMAGES = 4
_UNRECORDED = {"bounded_data", "network"}  # the solver's settings and the model's identity stand for these


class Sampler:
    def __init__(self, model: str, options: RuntimeOptions, device: torch.device) -> None:
        sampling = options if isinstance(options, SamplerOptions) else SamplerOptions()
        self.checkpoint, named = Checkpoint(model), checkpoint_named(sampling.scheduler)
        if named and named.has_weights and is_a_students(named.scheduler_config()):
            self.checkpoint = named  # a student's scheduler is nothing without its weights
        self.model_config, self.seed = model_config_of(self.checkpoint), options.seed
        if sampling is options:
            scheduler = self.scheduler_named(sampling.scheduler, sampling.eta)
        elif isinstance(scheduler := saved_scheduler(self.model_config), CalibratedScheduler):
            scheduler = self.scheduler_named("ode")  # the job chooses its own, and the calibration may be stale
        self.steps = step_count(scheduler, sampling.num_inference_steps)

        unet = self.checkpoint.weights_source.load_unet()
        self.pipe = quiet_pipeline(unet, scheduler, options.precision).to(device)
        self.classes, asked = self.pipe.classes, sampling.class_label
        self.class_label: Any = self.classes.number_of(str(asked)) if self.classes and asked is not None else asked
        self.pipe.checked_labels(self.labels([0]), 1)
        self.batch_size = options.batch_size or default_batch_size(device, self.pipe.image_shape)
        self.use(scheduler, self.steps)

    def scheduler_named(self, spec: str | None, eta: float | None = None) -> Any:
        if eta is not None:
            return named_scheduler(spec or "ddim", self.model_config, eta=eta)
        if spec is None:
            return scheduler_in(self.checkpoint, self.model_config)
        return named_scheduler(spec, self.model_config)

    def use(self, scheduler: Any, steps: int) -> None:
        self.pipe.scheduler, self.steps = scheduler, step_count(scheduler, steps)
        self.calls = call_count(scheduler, self.steps)
        self.pipe.checked_network()

    def variant(self, unet: Any, scheduler: Any, steps: int, precision: str | None = None) -> "Sampler":
        """A sampler of the same noises and labels, with another network or scheduler."""
        other = copy.copy(self)
        other.pipe = quiet_pipeline(unet, scheduler, precision or self.pipe.precision)
        other.use(scheduler, steps)
        return other

    def model_settings(self) -> dict[str, Any]:
        """What decides the images, apart from the scheduler."""
        precision = str(self.pipe.network.dtype).removeprefix("torch.")
        return self.identity | {"shape": self.pipe.image_shape, "seed": self.seed, "precision": precision}

    @property
    def identity(self) -> dict[str, Any]:
        schedule = saved_scheduler(self.model_config).model_options
        return self.pipe.network.fact("identity", lambda: model_identity(self.pipe.unet, schedule))

    def sampler_settings(self) -> dict[str, Any]:
        scheduler = self.pipe.scheduler
        is_ours = isinstance(scheduler, BaseScheduler)
        names = scheduler.options.keys() - _UNRECORDED if is_ours else inspect.signature(type(scheduler)).parameters
        return {
            "scheduler": type(scheduler).__name__,
            "num_inference_steps": self.steps,
            "class_label": self.class_label,
            "scheduler_options": {key: scheduler.config.get(key) for key in sorted(names) if key[0] != "_"},
        } | self._solver_settings(scheduler, self.steps)

    def reference_settings(self) -> dict[str, Any]:
        """What decides the converged images, apart from the model."""
        settings = self._solver_settings(*self.accurate_solver(CONVERGED_STEPS))
        return {f"reference_{key}": value for key, value in settings.items() if key != "solver_knee"}

    def _solver_settings(self, scheduler: Any, steps: int) -> dict[str, Any]:
        """What a solver of ours chose for this model, where that changes its images."""
        if not isinstance(scheduler, BaseScheduler):
            return {}
        config, family = scheduler.config, scheduler.family
        tuning, settings = family.tuning(config.bounded_data), {}
        if config.get("solver") == "multistep" and steps > 2 and tuning.knee != LAST_KNEE:
            settings["solver_knee"] = tuning.knee
        if config.get("timestep_spacing") == "auto" and tuning.ceiling < family.noise_sigma_bar:
            settings["highest_sigma"] = tuning.ceiling
        if self.pipe.needs_clipping(scheduler.make_plan(steps)):
            settings["clipping"] = True
        return settings

    def labels(self, indices: Sequence[int]) -> list[int] | None:
        """Each image's class number."""
        if self.class_label is not None:
            return [self.class_label] * len(indices)
        return self.classes.in_turn(indices) if self.classes else None

    def in_batches(
        self, indices: Sequence[int], work: Callable[[Sequence[int]], Result], calls: int
    ) -> Iterator[tuple[Sequence[int], Result]]:
        """Apply `work`, which calls the network `calls` times, to each batch. The batch halves when memory runs out."""
        self.pipe.network.expect(len(indices) * calls)
        return in_fitting_batches(indices, work, self)

    def noise(self, indices: Sequence[int], purpose: str = "sample") -> Tensor:
        return draw_noise(generators_for(self.seed, indices, purpose), self.pipe.image_shape)

    def images(self, indices: Sequence[int], purpose: str = "sample") -> Iterator[tuple[Sequence[int], Tensor]]:
        """Batches of images in [0, 1], each with its indices."""

        def make(batch: Sequence[int]) -> Tensor:
            generators = generators_for(self.seed, batch, purpose)
            noise = draw_noise(generators, self.pipe.image_shape)
            return self.pipe(None, self.steps, generators, noise, self.labels(batch), "pt").images

        return self.in_batches(indices, make, self.calls)

    def accurate_solver(self, steps: int) -> tuple[BaseScheduler, int]:
        """The default ODE solver and its step count. A student follows no ODE, so its own steps stand in."""
        saved = saved_scheduler(self.model_config)
        if saved.distilled_steps:
            return saved, saved.distilled_steps
        ode = ProbabilityFlowScheduler.default_for(self.model_config, bounded_data=True)
        return ode, min(steps, ode.most_tuned_steps)

    def gathered(self, processes: Processes, count: int, purpose: str = "sample") -> Tensor:
        """The first `count` images, made by all the processes together."""
        images, share = torch.zeros(count, *self.pipe.image_shape), processes.share(range(count))
        for indices, batch in processes.counted(f"{self.calls} calls", self.images(share, purpose), len(share), False):
            images[list(indices)] = batch.cpu()
        return processes.total(images)

    def converged_images(self, folder: Path, processes: Processes, count: int, purpose: str = "sample") -> Tensor:
        """Those images with the ODE solved accurately in float32, once a coarser solve has confirmed them.

        Both are kept in `folder`.
        """
        solver, steps = self.accurate_solver(CONVERGED_STEPS)

        def solved(name: str, steps: int, count: int) -> Tensor:
            def solve() -> Stored:
                accurate = self.variant(self.pipe.unet, solver, steps, precision="fp32")
                return {"images": accurate.gathered(processes, count, purpose)}, {}

            return cached_tensors(folder / name, processes, solve)[0]["images"]

        is_unconfirmed = (folder / "converged.safetensors").exists() and not (folder / _CHECK_FILE).exists()
        images = solved("converged.safetensors", steps, count)
        if not solver.distilled_steps:
            coarse_steps = min(CONVERGED_STEPS // 5, max(1, 3 * steps // 4))
            try:
                require_converged(images, solved(_CHECK_FILE, coarse_steps, min(count, _CHECKED_IMAGES)))
            except ValueError as error:
                if not is_unconfirmed:
                    raise
                (folder / _CHECK_FILE).unlink(missing_ok=True)
                raise ValueError(
                    f"this model does not give the converged images in {folder}; start a new folder"
                ) from error
        return images


def quiet_pipeline(unet: Any, scheduler: Any, precision: str) -> GeneralizedDDIMPipeline:
    """For weights that stay as they are, so that no batch waits for the device to check them."""
    pipe = GeneralizedDDIMPipeline(unet, scheduler)
    pipe.precision, pipe._weights_may_change = precision, False
    pipe.set_progress_bar_config(disable=True)
    return pipe
