"""The pipeline: any `UNet2DModel` with any scheduler, on the tuned path."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, SchedulerMixin, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from ddim_ext import checks, pixels
from ddim_ext.checkpoints import HUB_KEYWORDS, Checkpoint
from ddim_ext.core.noise import draw_noise, generators_for, slerp
from ddim_ext.core.process import working_dtype
from ddim_ext.runtime import Network, image_shape
from ddim_ext.sampling import Generators, is_replayable, replay_scheduler, run_scheduler, step_count
from ddim_ext.schedulers.calibrated import CalibratedScheduler
from ddim_ext.schedulers.inversion import InverseScheduler
from ddim_ext.schedulers.specs import saved_scheduler
from ddim_ext.schedulers.stock import nearest_stock_pipeline

Labels = int | Sequence[int] | Tensor | None
Images = Image.Image | Sequence[Image.Image] | Tensor
StepCallback = Callable[["GeneralizedDDIMPipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]


class GeneralizedDDIMPipeline(DiffusionPipeline):
    """Samples, inverts and interpolates with a `UNet2DModel`, which it never modifies.

    Attributes:
        precision: `auto` runs the network in half precision where the hardware has it natively.
            `fp32` is exact; `bf16` and `fp16` force a choice. The sampler's state is float32 in all.
    """

    model_cpu_offload_seq = "unet"
    precision = "auto"
    _network: Network | None = None
    _inverse: tuple[Any, Any] = (None, None)  # a scheduler's config, and that scheduler run backwards
    _weights_may_change = True

    def __init__(self, unet: UNet2DModel, scheduler: SchedulerMixin) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        unet: UNet2DModel | None = None,
        scheduler: SchedulerMixin | None = None,
        precision: str = "auto",
        **options: Any,
    ) -> "GeneralizedDDIMPipeline":
        """Load a Hub id or a folder. Other keywords, such as `revision` or `dtype`, mean what they do in diffusers.

        A checkpoint saved with a scheduler of ours keeps it. Any other gets `ProbabilityFlowScheduler`.
        """
        hub_options = {key: options.pop(key) for key in HUB_KEYWORDS if key in options}
        checkpoint = Checkpoint(pretrained_model_name_or_path, **hub_options)
        if scheduler is None:
            scheduler = saved_scheduler(checkpoint.scheduler_config())
        pipeline = cls(checkpoint.weights_source().load_unet(**options) if unet is None else unet, scheduler)
        pipeline.register_to_config(_name_or_path=checkpoint.name)
        pipeline.precision = precision
        return pipeline

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Save with stock class names only. Plain diffusers loads the nearest stock scheduler, and we ours."""
        nearest_stock_pipeline(self.unet, self.scheduler).save_pretrained(str(save_directory), *args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_network": None}  # prepacked weights cannot be copied, and are rebuilt on use

    def to(self, *args: Any, **options: Any) -> "GeneralizedDDIMPipeline":
        self._network = None  # or its weights would stay on the old device
        return super().to(*args, **options)

    @property
    def network(self) -> Network:
        """The tuned twin of `unet`, rebuilt whenever that has changed."""
        known = self._network
        is_same = known is not None and known.model is self.unet and known.precision == self.precision
        if known is None or not is_same or (self._weights_may_change and not known.is_current()):
            known = self._network = Network(self.unet, self.precision, self.scheduler.config.num_train_timesteps)
        return known

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return image_shape(self.unet.config)

    @property
    def num_classes(self) -> int | None:
        return getattr(self.unet.config, "num_class_embeds", None)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int | None = None,
        num_inference_steps: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        class_labels: Labels = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Make images.

        Args:
            batch_size: by default, as many as there are latents, generators or labels, or else 1.
            num_inference_steps: by default the scheduler's own count if it has one, or else 20.
            generator: one for the batch, or a list with one for each image.
            latents: unit Gaussian noise to start from, or the result of `invert`.
            class_labels: one label, or one for each image.
            output_type: `pil`; `pt` or `np` for floats in [0, 1]; `latent` for the unclamped last state.
            callback_on_step_end: called as `(pipe, index, timestep, {"latents": state})`. It may return
                that dictionary with other latents.
        """
        checks.one_of("output_type", output_type, ("pil", "pt", "np", "latent"))
        if batch_size is None:
            batch_size = next(filter(None, map(_length, (latents, generator, class_labels))), 1)
        checks.whole_number("batch_size", batch_size, 1)
        if isinstance(generator, list) and len(generator) != batch_size:
            raise ValueError(f"got {len(generator)} generators for {batch_size} images")
        network = self.checked_network()
        if latents is None:
            latents = randn_tensor((batch_size, *self.image_shape), generator, self._device_of(network), torch.float32)
        elif latents.ndim != 4 or latents.shape[:2] != (batch_size, self.unet.config.in_channels):
            expected = f"({batch_size}, {self.unet.config.in_channels}, height, width)"
            raise ValueError(f"latents must have shape {expected}; got {tuple(latents.shape)}")

        def after_step(index: int, timestep: Tensor, state: Tensor) -> Tensor:
            changes = callback_on_step_end and callback_on_step_end(self, index, timestep, {"latents": state})
            return changes.get("latents", state) if changes else state

        callback = None if callback_on_step_end is None else after_step
        samples = self._run(network, self.scheduler, latents, num_inference_steps, class_labels, generator, callback)
        images = samples if output_type == "latent" else self._format(self.to_images(samples), output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    @torch.no_grad()
    def invert(self, images: Images, num_inference_steps: int | None = None, class_labels: Labels = None) -> Tensor:
        """The latents that `pipe(latents=..., num_inference_steps=...)` turns back into `images`.

        Pillow images are fitted to the model's channels and size. A tensor holds floats in [0, 1], or uint8.
        """
        if self._inverse[0] is not self.scheduler.config:
            self._inverse = self.scheduler.config, InverseScheduler(self.scheduler)
        steps, samples = step_count(self.scheduler, num_inference_steps), self.to_samples(self._as_batch(images))
        return self._run(self.checked_network(), self._inverse[1], samples, steps, class_labels)

    @torch.no_grad()
    def interpolate(
        self,
        start: Image.Image | Tensor | int,
        end: Image.Image | Tensor | int,
        num_frames: int = 8,
        num_inference_steps: int | None = None,
        class_labels: int | None = None,
        output_type: str = "pil",
    ) -> Any:
        """Frames along the arc between two latents, ends included. Each end is an image or a seed."""
        latents = self.latents_between(start, end, num_frames, num_inference_steps, class_labels)
        # With η > 0, every frame gets the same noise at each step, so that the path stays smooth.
        generators = generators_for(0, [0] * num_frames, "interpolation")
        return self(None, num_inference_steps, generators, latents, class_labels, output_type).images

    def latents_between(
        self,
        start: Image.Image | Tensor | int,
        end: Image.Image | Tensor | int,
        num_frames: int,
        num_inference_steps: int | None = None,
        class_labels: int | None = None,
    ) -> Tensor:
        """The latents of `interpolate`'s frames. A seed stands for the first image of `ddim-ext sample --seed`."""
        checks.whole_number("num_frames", num_frames, 2)
        first, last = (
            draw_noise(generators_for(each, [0]), self.image_shape)
            if isinstance(each, int)
            else self.invert(each, num_inference_steps, class_labels).cpu()
            for each in (start, end)
        )
        if len(first) != 1 or len(last) != 1:
            raise ValueError("each end of an interpolation is one image or one seed")
        return slerp(first[0], last[0], torch.linspace(0, 1, num_frames))

    def to_images(self, samples: Tensor) -> Tensor:
        """From the network's range to [0, 1]."""
        return (samples if self._is_variance_exploding else samples / 2 + 0.5).clamp(0, 1)

    def to_samples(self, images: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1], to the network's range."""
        images = images / 255 if images.dtype == torch.uint8 else images
        return images if self._is_variance_exploding else images * 2 - 1

    @property
    def _is_variance_exploding(self) -> bool:
        return getattr(self.scheduler, "is_variance_exploding", False)

    def _device_of(self, network: Network) -> torch.device:
        """An offloaded model runs elsewhere than it lies. Asking where takes milliseconds, and a tuned one never is."""
        return network.device if network.is_tuned else self._execution_device

    def _run(
        self,
        network: Network,
        scheduler: Any,
        start: Tensor,
        steps: int | None,
        class_labels: Labels,
        generator: Generators = None,
        after_step: Callable[[int, Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        _check_size(self.unet, start.shape)
        labels = self.checked_labels(class_labels, len(start))
        scheduler.set_timesteps(step_count(scheduler, steps))
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)  # where the first timestep repeats, stock would begin at the second
        start = start.to(working_dtype(start))
        if after_step is None and network.can_replay and is_replayable(scheduler, start):
            return replay_scheduler(network, scheduler, start, labels, generator)
        start = start.to(self._device_of(network))
        result = run_scheduler(network, scheduler, start, labels, generator, after_step, self.progress_bar)
        if not network.is_tuned:
            self.maybe_free_model_hooks()
        return result

    def checked_network(self) -> Network:
        """Refuses a calibration that was fitted to other weights, which would give poor images without a sign."""
        network, scheduler = self.network, self.scheduler
        if isinstance(scheduler, CalibratedScheduler) and not network.is_one_of(scheduler.config.fingerprints):
            raise ValueError("this scheduler was calibrated for other weights; run calibrate on this model")
        return network

    def checked_labels(self, class_labels: Labels, count: int) -> Tensor | None:
        """One label for each of `count` images."""
        if class_labels is None:
            if self.num_classes:
                raise ValueError(f"this model needs class_labels, from 0 to {self.num_classes - 1}")
            return None
        if isinstance(self.unet, UNet2DModel) and self.unet.class_embedding is None:
            raise ValueError("this model is not class-conditional, so it takes no class label")
        labels = torch.atleast_1d(torch.as_tensor(class_labels))
        if len(labels) not in (1, count):
            raise ValueError(f"got {len(labels)} class labels for {count} images")
        if self.num_classes and (labels.is_floating_point() or labels.min() < 0 or labels.max() >= self.num_classes):
            raise ValueError(f"class labels must be whole numbers from 0 to {self.num_classes - 1}")
        return labels.expand(count, *labels.shape[1:])

    def _as_batch(self, images: Images) -> Tensor:
        channels, height, width = self.image_shape
        if not isinstance(images, Tensor):
            listed = [images] if isinstance(images, Image.Image) else list(images)
            if not listed or not all(isinstance(image, Image.Image) for image in listed):
                raise ValueError("images must be one or more Pillow images, or a tensor")
            return torch.stack([pixels.to_pixels(image, channels, (height, width)) for image in listed])
        batch = images[None] if images.ndim == 3 else images
        if batch.ndim != 4 or batch.shape[1] != channels:
            raise ValueError(f"images must have shape (count, {channels}, height, width); got {tuple(images.shape)}")
        if batch.dtype != torch.uint8 and not (batch.min() >= 0 and batch.max() <= 1):
            raise ValueError("a tensor of images must be uint8, or hold floats in [0, 1]")
        return batch

    @staticmethod
    def _format(images: Tensor, output_type: str) -> Any:
        if output_type == "pil":
            return [pixels.to_pil(image) for image in pixels.quantize(images)]
        return images.permute(0, 2, 3, 1).cpu().numpy() if output_type == "np" else images


def _length(batch: Any) -> int | None:
    return len(batch) if isinstance(batch, Sequence) or getattr(batch, "shape", None) else None


def _check_size(unet: Any, shape: Sequence[int]) -> None:
    checks.whole_number("the height and width", max(shape[-2:]), 1, checks.MAX_SIDE)
    multiple = 2 ** (len(getattr(unet.config, "block_out_channels", [0])) - 1)
    if shape[-2] % multiple or shape[-1] % multiple:
        raise ValueError(f"this model needs a height and width divisible by {multiple}; got {shape[-2]}×{shape[-1]}")
