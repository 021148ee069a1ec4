"""A model set up from a job's options, which makes any image of a seed by its index."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ddim_ext.calibration.binding import require_bound
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.metrics import require_converged
from ddim_ext.core.noise import generators_for
from ddim_ext.core.solvers import LAST_KNEE
from ddim_ext.io.runs import begun_with
from ddim_ext.io.storage import Stored, cached_tensors
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.classes import Classes
from ddim_ext.models.identity import model_identity
from ddim_ext.options import PromptOptions, RuntimeOptions, SamplerOptions
from ddim_ext.runtime.any_network import AnyNetwork
from ddim_ext.runtime.devices import default_batch_size, in_fitting_batches
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.precision import name_of, precision_named
from ddim_ext.runtime.processes import Processes
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.steps import call_count, step_count
from ddim_ext.specs import default_solver, model_config_of, named_scheduler, saved_scheduler, scheduler_in

CONVERGED_STEPS = 100
_CHECK_FILE = "converged-check.safetensors"
_CHECKED_IMAGES = 4
# The solver's settings, the model's identity and the job's own guidance stand for these.
_UNRECORDED = {"bounded_data", "network", "guidance_scale"}


def _precision_of(options: RuntimeOptions) -> str:
    """Left to us, it is the one that the job's folder was begun in, on whatever machine."""
    folder = getattr(options, "output_dir", None)
    begun = begun_with(folder) if folder is not None and options.precision == "auto" else None
    return precision_named(begun and begun.get("precision")) or options.precision


class Sampler(ABC):
    pipe: Any
    classes: Classes | None = None
    image_shape: tuple[int, int, int]
    passes_per_call = 1

    def __init__(self, checkpoint: Checkpoint, options: RuntimeOptions, device: torch.device) -> None:
        self.checkpoint, self.device, self.seed = checkpoint, device, options.seed
        self.model_config, self.precision = model_config_of(checkpoint), _precision_of(options)
        self.bears_int8 = options.bears_int8
        sampling = options if isinstance(options, SamplerOptions) else SamplerOptions()
        if sampling is options:
            scheduler = self.scheduler_named(sampling.scheduler, sampling.eta)
        elif isinstance(scheduler := saved_scheduler(self.model_config), CalibratedScheduler):
            scheduler = self.scheduler_named("ode")  # the job chooses its own, and the calibration may be stale
        self.steps = step_count(scheduler, sampling.num_inference_steps)
        self.class_label: Any = sampling.class_label
        self.asked = PromptOptions(**{key: each for key, each in vars(options).items() if key in vars(PromptOptions())})
        if self.asked.guidance_scale is None:
            self.asked.guidance_scale = scheduler.config.get("guidance_scale")
        self._load(scheduler)
        self.batch_size = options.batch_size or default_batch_size(device, self.image_shape, self.passes_per_call)
        self.use(scheduler, self.steps)

    @abstractmethod
    def _load(self, scheduler: Any) -> None:
        """Set `pipe`, `image_shape` and the other attributes that the class declares."""

    @property
    @abstractmethod
    def network(self) -> Network | AnyNetwork: ...

    @abstractmethod
    def _condition_settings(self) -> dict[str, Any]:
        """The guidance and prompts that decide the images."""

    @abstractmethod
    def _make(self, indices: Sequence[int], generators: list[torch.Generator]) -> Tensor: ...

    @abstractmethod
    def edited(
        self,
        indices: Sequence[int],
        images: Tensor,
        mask: Tensor | None,
        strength: float,
        labels: list[int] | None,
        source: Any,
    ) -> Tensor:
        """These pictures, edited with the noises and prompts of `indices`, or inverted under `source`."""

    @abstractmethod
    def calibrate(self, counts: list[int], budget: int, answers: Path) -> CalibratedScheduler: ...

    @abstractmethod
    def _use_precision(self, precision: str) -> None:
        """Give this sampler a pipeline of its own, on the same weights."""

    def _needs_clipping(self, scheduler: BaseScheduler, steps: int) -> bool:
        return False

    def scheduler_named(self, spec: str | None, eta: float | None = None) -> Any:
        if eta is not None:
            return named_scheduler(spec or "ddim", self.model_config, eta=eta)
        if spec is None:
            return scheduler_in(self.checkpoint, self.model_config)
        return named_scheduler(spec, self.model_config)

    def use(self, scheduler: Any, steps: int) -> None:
        self.pipe.scheduler, self.steps = scheduler, step_count(scheduler, steps)
        self.calls = call_count(scheduler, self.steps)
        if isinstance(scheduler, CalibratedScheduler):
            require_bound(scheduler.config, self.network.model)

    def variant(self, scheduler: Any, steps: int, precision: str | None = None) -> Self:
        """A sampler of the same noises and conditions, with another scheduler."""
        other = copy.copy(self)
        other.pipe = copy.copy(self.pipe)
        if precision is not None:
            other._use_precision(precision)
        other.use(scheduler, steps)
        return other

    def model_settings(self) -> dict[str, Any]:
        """What decides the images, apart from the scheduler."""
        own = {"shape": self.image_shape, "seed": self.seed, "precision": name_of(self.network.dtype)}
        return self.identity | own | self._condition_settings()

    @cached_property
    def identity(self) -> dict[str, Any]:
        others = {name: each for name, each in self.pipe.components.items() if name not in ("unet", "transformer")}
        return model_identity(self.network.model, saved_scheduler(self.model_config).model_options, **others)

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
        if self._needs_clipping(scheduler, steps):
            settings["clipping"] = True
        return settings

    def labels(self, indices: Sequence[int]) -> list[int] | None:
        """Each image's class number."""
        if self.class_label is not None:
            return [self.class_label] * len(indices)
        return self.classes.in_turn(indices) if self.classes else None

    def in_batches[Result](
        self, indices: Sequence[int], work: Callable[[Sequence[int]], Result], calls: int
    ) -> Iterator[tuple[Sequence[int], Result]]:
        """Apply `work`, which calls the network `calls` times, to each batch. The batch halves when memory runs out."""
        self.network.expect(len(indices) * calls * self.passes_per_call)
        return in_fitting_batches(indices, work, self)

    def images(self, indices: Sequence[int], purpose: str = "sample") -> Iterator[tuple[Sequence[int], Tensor]]:
        """Batches of images in [0, 1], each with its indices."""
        return self.in_batches(
            indices, lambda batch: self._make(batch, generators_for(self.seed, batch, purpose)), self.calls
        )

    def accurate_solver(self, steps: int) -> tuple[BaseScheduler, int]:
        """The default ODE solver and its step count. A student follows no ODE, so its own steps stand in."""
        saved = saved_scheduler(self.model_config)
        if saved.distilled_steps:
            return saved, saved.distilled_steps
        ode = default_solver(self.model_config)
        return ode, min(steps, ode.most_tuned_steps)

    def gathered(self, processes: Processes, count: int, purpose: str = "sample") -> Tensor:
        """The first `count` images, made by all the processes together."""
        images, share = torch.zeros(count, *self.image_shape), processes.share(range(count))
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
                accurate = self.variant(solver, steps, precision="fp32")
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
