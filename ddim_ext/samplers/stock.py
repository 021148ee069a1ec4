"""A job's sampler for any other stock image pipeline, such as Stable Diffusion, DiT, SD3 or Flux."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddim_ext.calibration.binding import network_of
from ddim_ext.calibration.calibrator import calibrate_pipeline
from ddim_ext.calibration.hosts import PipelineHost, default_guidance
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.denoiser import NetworkCall
from ddim_ext.core.noise import generators_for
from ddim_ext.editing import Editor
from ddim_ext.io.prompts import Prompts
from ddim_ext.models.classes import Classes
from ddim_ext.models.codecs import LatentCodec
from ddim_ext.models.stock_pipelines import load_stock_pipeline
from ddim_ext.runtime.any_network import AnyNetwork
from ddim_ext.samplers.base import Sampler
from ddim_ext.specs import default_solver

_LARGEST_CALIBRATION_BATCH = 16


class StockSampler(Sampler):
    def _load(self, scheduler: Any) -> None:
        asked, self._prompts = self.asked, Prompts(self.asked)
        self.pipe = load_stock_pipeline(self.checkpoint.weights_source, self.device, self.precision == "fp32")
        self.pipe.set_progress_bar_config(disable=True)
        self._takes, self._kind = inspect.signature(self.pipe.__call__).parameters, type(self.pipe).__name__
        guidance = default_guidance(self.pipe) if asked.guidance_scale is None else asked.guidance_scale
        fixed = {
            "guidance_scale": guidance,
            "height": asked.height,
            "width": asked.width,
            "null_class": asked.null_class,
        }
        self._fixed = {name: each for name, each in fixed.items() if each is not None}
        self._network = AnyNetwork(network_of(self.pipe), self.precision)
        self._install_network()
        self._check_conditions()

        # A pipeline shows the size of its pictures, and whether it doubles its batch, only by running.
        self.pipe.scheduler, self.steps, steps = default_solver(self.model_config), 1, self.steps
        try:
            channels, height, width = self._make([0], generators_for(0, [0], "probe")).shape[1:]
        except (AttributeError, TypeError) as error:  # how it meets a missing text encoder or input
            raise ValueError(f"{self._kind} does not run from these options alone: {error}") from error
        self.image_shape, self.passes_per_call, self.steps = (channels, height, width), self._network.passes, steps

    def _check_conditions(self) -> None:
        if unknown := sorted({*self._fixed, *self._prompts.columns} - self._takes.keys()):
            raise ValueError(f"a {self._kind} takes no {', '.join(unknown)}")
        if "class_labels" in self._takes:
            names = {number: name for name, number in getattr(self.pipe, "labels", {}).items()}
            numbers = sorted(names) or range(self._network.model.config.num_embeds_ada_norm)
            self.classes = Classes(numbers, [names[number] for number in numbers] if names else None)
            if self.class_label is not None:
                self.class_label = self.classes.number_of(
                    str(getattr(self.pipe, "labels", {}).get(self.class_label, self.class_label))
                )
        elif self.class_label is not None:
            raise ValueError(f"a {self._kind} takes no class_label")
        elif "prompt" in self._takes and not {"prompt", "prompt_embeds"} & self._prompts.columns.keys():
            raise ValueError(f"a {self._kind} needs prompt or prompts_file")

    @property
    def network(self) -> AnyNetwork:
        return self._network

    def _install_network(self) -> None:
        setattr(
            self.pipe, "unet" if getattr(self.pipe, "unet", None) is not None else "transformer", self._network.module
        )

    def _use_precision(self, precision: str) -> None:
        model = self._network.model
        # A network that was loaded in half precision has nothing more exact to give.
        self._network = AnyNetwork(model, precision if model.dtype == torch.float32 else "auto")
        self._install_network()

    def _condition_settings(self) -> dict[str, Any]:
        return {"guidance_scale": self._fixed.get("guidance_scale"), **self._prompts.settings}

    def _conditions(self, indices: Sequence[int], labels: list[int] | None = None) -> dict[str, Any]:
        if self.classes:
            return {"class_labels": labels or self.labels(indices)}
        dtype, found = self._network.model.dtype, self._prompts.at(indices) or {"batch_size": len(indices)}
        return {
            name: each.to(self.device, dtype if each.is_floating_point() else None)
            if isinstance(each, Tensor)
            else each
            for name, each in found.items()
        }

    def _make(self, indices: Sequence[int], generators: list[torch.Generator]) -> Tensor:
        keywords = self._fixed | self._conditions(indices)
        with _stepping_with(self.pipe.scheduler, generators):
            made = self.pipe(**keywords, num_inference_steps=self.steps, generator=generators, output_type="np")
        if getattr(getattr(made, "images", None), "ndim", 0) != 4:
            raise ValueError(f"a {self._kind} does not make pictures; use it in Python, with a ddim-ext scheduler")
        return torch.from_numpy(made.images).permute(0, 3, 1, 2).float()

    def calibrate(self, counts: list[int], budget: int, answers: Path) -> CalibratedScheduler:
        size, choices = min(self.batch_size, _LARGEST_CALIBRATION_BATCH), len(self.classes or self._prompts) or 1
        order = torch.randperm(choices, generator=torch.Generator().manual_seed(0)).tolist()  # files are often sorted

        def prompts_at(indices: Sequence[int]) -> dict[str, Any]:
            return self._conditions([order[index % choices] for index in indices])

        return calibrate_pipeline(
            self.pipe, counts, budget, self.seed, self._fixed | prompts_at(range(size)), answers, prompts_at
        )

    def edited(
        self,
        indices: Sequence[int],
        images: Tensor,
        mask: Tensor | None,
        strength: float,
        labels: list[int] | None,
        source: Any,
    ) -> Tensor:
        autoencoder: Any = getattr(self.pipe, "vae", None)
        solver = default_solver(self.model_config)
        if type(autoencoder).__name__ != "AutoencoderKL" or autoencoder.config.get("latents_mean"):
            raise ValueError(f"edit needs a plain AutoencoderKL, which this {self._kind} does not have")
        keywords = self._fixed | self._conditions(indices, labels)
        with torch.no_grad():
            host, inverting = PipelineHost(self.pipe, solver, keywords), None
            if source is not None:
                if self.classes:
                    own = self._conditions(indices, [self.classes.number_of(str(source))] * len(indices))
                elif "prompt" in keywords:
                    own = {"prompt": [str(source)] * len(indices)}
                else:
                    raise ValueError("source_prompt needs prompts as text")
                # Guidance pushes a path off the model's own, and inverting under it is far less exact.
                unguided = {"guidance_scale": 1.0} if self.passes_per_call > 1 else {}
                inverting = self._as_network(PipelineHost(self.pipe, solver, keywords | own | unguided))
            scheduler = self.pipe.scheduler
            if isinstance(scheduler, CalibratedScheduler):
                scheduler = solver
            editor = Editor(
                scheduler,
                solver,
                LatentCodec(autoencoder),
                self.steps,
                generators_for(self.seed, indices, "edit"),
                host.mu,
            )
            images, mask = images.to(self.device) / 255, None if mask is None else mask.to(self.device)
            samples = editor.samples(self._as_network(host), images, strength, mask, inverting)
            return editor.pictures(images, samples, strength, mask)

    def _as_network(self, host: PipelineHost) -> NetworkCall:
        """The pipeline, with its prompts and guidance, as a function of plain latents."""

        def network(sample: Tensor, timestep: Tensor) -> Tensor:
            is_packed = len(host.shape) == 2
            given = self.pipe._pack_latents(sample, *sample.shape) if is_packed else sample
            output = host.ask(given.cpu(), timestep.cpu(), range(len(sample))).to(sample)
            return (
                self.pipe._unpack_latents(output, *self.image_shape[1:], self.pipe.vae_scale_factor)
                if is_packed
                else output
            )

        return network


@contextmanager
def _stepping_with(scheduler: Any, generators: list[torch.Generator]) -> Iterator[None]:
    """Flow pipelines and DiT give `step` no generator, so a stochastic one would draw from the global one."""
    step = scheduler.step

    @wraps(step)
    def seeded(output: Tensor, *given: Any, **named: Any) -> Any:
        return step(output, *given, **named | {"generator": generators * (len(output) // len(generators))})

    if "generator" in inspect.signature(step).parameters:
        scheduler.step = seeded
    try:
        yield
    finally:
        vars(scheduler).pop("step", None)
