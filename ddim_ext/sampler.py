"""A pipeline set up from a job's options, which makes any image of a seed by its index."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ddim_ext.core.metrics import require_converged
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.core.solvers import LAST_KNEE
from ddim_ext.io.storage import Stored, cached_tensors
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.identity import fingerprint
from ddim_ext.models.unets import labels_in_turn
from ddim_ext.options import RuntimeOptions, SamplerOptions
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.runtime.devices import default_batch_size, in_fitting_batches
from ddim_ext.runtime.processes import Processes
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import call_count, step_count
from ddim_ext.specs import named_scheduler, saved_scheduler

Result = TypeVar("Result")

CONVERGED_STEPS = 100
_CHECKED_IMAGES = 4


class Sampler:
    def __init__(self, model: str, options: RuntimeOptions, device: torch.device) -> None:
        self.checkpoint = Checkpoint(model)
        self.model_config = self.checkpoint.scheduler_config()
        self.seed = options.seed
        sampling = options if isinstance(options, SamplerOptions) else SamplerOptions()
        scheduler = self.scheduler_named(sampling.scheduler, sampling.eta)
        self.steps = step_count(scheduler, sampling.num_inference_steps)
        self.class_label = sampling.class_label

        unet = self.checkpoint.weights_source().load_unet()
        self.pipe = quiet_pipeline(unet, scheduler, options.precision).to(device)
        self.pipe.checked_labels(self.labels([0]), 1)
        self.batch_size = options.batch_size or default_batch_size(device, self.pipe.image_shape)
        self.use(scheduler, self.steps)

    def scheduler_named(self, spec: str | None, eta: float | None = None) -> Any:
        if eta is not None:
            return named_scheduler(spec or "ddim", self.model_config, eta=eta)
        return saved_scheduler(self.model_config) if spec is None else named_scheduler(spec, self.model_config)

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
        shape = self.pipe.image_shape
        return {"weights": fingerprint(self.pipe.unet), "shape": shape, "seed": self.seed, "precision": precision}

    def sampler_settings(self) -> dict[str, Any]:
        scheduler = self.pipe.scheduler
        is_ours = isinstance(scheduler, BaseScheduler)
        # The effect of `bounded_data` is among the solver's settings.
        names = (
            scheduler.options.keys() - {"bounded_data"} if is_ours else inspect.signature(type(scheduler)).parameters
        )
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

    def labels(self, indices: Sequence[int]) -> Tensor | None:
        if self.class_label is not None:
            return torch.full((len(indices),), self.class_label)
        return labels_in_turn(indices, self.pipe.num_classes)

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

            return cached_tensors(folder / f"{name}.safetensors", processes, solve)[0]["images"]

        images = solved("converged", steps, count)
        if not solver.distilled_steps:
            coarse_steps = min(CONVERGED_STEPS // 5, max(1, 3 * steps // 4))
            require_converged(images, solved("converged-check", coarse_steps, min(count, _CHECKED_IMAGES)))
        return images


def quiet_pipeline(unet: Any, scheduler: Any, precision: str) -> GeneralizedDDIMPipeline:
    """For weights that stay as they are, so that no batch waits for the device to check them."""
    pipe = GeneralizedDDIMPipeline(unet, scheduler)
    pipe.precision, pipe._weights_may_change = precision, False
    pipe.set_progress_bar_config(disable=True)
    return pipe
