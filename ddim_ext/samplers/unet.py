"""A job's sampler for a `UNet2DModel`, in our own pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddim_ext.calibration.calibrator import calibrate_pipeline
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.pipeline import GeneralizedDDIMPipeline, pipeline_of
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.precision import without_int8
from ddim_ext.samplers.base import Sampler
from ddim_ext.schedulers.base import BaseScheduler


def quiet_pipeline(unet: Any, scheduler: Any, precision: str, autoencoder: Any = None) -> GeneralizedDDIMPipeline:
    """For weights that stay as they are, so that no batch waits for the device to check them."""
    pipe = pipeline_of(unet, scheduler, autoencoder)
    pipe.precision, pipe._weights_may_change = precision, False
    pipe.set_progress_bar_config(disable=True)
    return pipe


class UNetSampler(Sampler):
    pipe: GeneralizedDDIMPipeline

    def _load(self, scheduler: Any) -> None:
        source, asked = self.checkpoint.weights_source, self.asked
        pipe = quiet_pipeline(source.load_unet(), scheduler, self.precision, source.load_autoencoder())
        if not (asked.prompt is asked.prompts_file is asked.negative_prompt is None):
            raise ValueError(f"{source.name} takes no prompts")
        pipe.guidance_scale = 1 if asked.guidance_scale is None else asked.guidance_scale
        pipe.null_class = None if asked.null_class is None else str(asked.null_class)
        self.pipe, self.classes = pipe.to(self.device), pipe.classes
        if not self.bears_int8:
            pipe.precision = without_int8(pipe.unet, self.precision)
        self.sample_shape = pipe.sample_shape_for(asked.height, asked.width)
        self.image_shape, self.passes_per_call = pipe.codec.image_shape(self.sample_shape), 2 if pipe.guidance() else 1
        if self.classes and self.class_label is not None:
            self.class_label = self.classes.number_of(str(self.class_label))
        pipe.checked_labels(self.labels([0]), 1)

    @property
    def network(self) -> Network:
        return self.pipe.network

    def _condition_settings(self) -> dict[str, Any]:
        guidance, null_class = self.pipe.guidance(), self.pipe.null_class
        return ({"guidance_scale": guidance.scale} if guidance else {}) | (
            {"null_class": null_class} if null_class else {}
        )

    def _use_precision(self, precision: str) -> None:
        self.pipe.precision = precision

    def _needs_clipping(self, scheduler: BaseScheduler, steps: int) -> bool:
        return self.pipe.needs_clipping(scheduler.make_plan(steps))

    def noise(self, indices: Sequence[int], purpose: str = "sample") -> Tensor:
        return draw_noise(generators_for(self.seed, indices, purpose), self.sample_shape)

    def _make(self, indices: Sequence[int], generators: list[torch.Generator]) -> Tensor:
        noise = draw_noise(generators, self.sample_shape)
        return self.pipe(None, self.steps, generators, noise, self.labels(indices), "pt").images

    def edited(
        self,
        indices: Sequence[int],
        images: Tensor,
        mask: Tensor | None,
        strength: float,
        labels: list[int] | None,
        source: Any,
    ) -> Tensor:
        source = self.classes.number_of(str(source)) if self.classes and source is not None else source
        edit: dict[str, Any] = {"image": images, "mask_image": mask, "strength": strength, "source_labels": source}
        return self.pipe(
            None, self.steps, generators_for(self.seed, indices, "edit"), None, labels, "pt", **edit
        ).images

    def calibrate(self, counts: list[int], budget: int, answers: Path) -> CalibratedScheduler:
        keywords = {"batch_size": self.batch_size, "height": self.asked.height, "width": self.asked.width}
        return calibrate_pipeline(self.pipe, counts, budget, self.seed, keywords, answers)
