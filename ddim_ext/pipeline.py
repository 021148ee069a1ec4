"""The pipeline: any `UNet2DModel` with any scheduler, on the tuned path."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, SchedulerMixin, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from ddim_ext import checks
from ddim_ext.calibration.binding import require_bound
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.core.clipping import clipped_share
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.noise import draw_noise, generators_for, shared_generators, slerp
from ddim_ext.core.plans import Plan, Step
from ddim_ext.core.tensors import working_dtype
from ddim_ext.io import pixels
from ddim_ext.models.checkpoints import HUB_KEYWORDS, SCHEDULER_FILE, Checkpoint, read_json
from ddim_ext.models.classes import Classes
from ddim_ext.models.codecs import PixelCodec
from ddim_ext.models.sampling import Generators, run_plan
from ddim_ext.models.unets import image_shape, label_conditions, rows_in_turn
from ddim_ext.runtime.network import Network
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.steps import has_plan, step_count
from ddim_ext.schedulers.stock import nearest_stock_pipeline, run_scheduler, to_oneself
from ddim_ext.specs import model_config_of, scheduler_in

Labels = int | str | Sequence[int | str] | Tensor | None
Images = Image.Image | Sequence[Image.Image] | Tensor
StepCallback = Callable[["GeneralizedDDIMPipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]

_PROBED_NOISES = 3


class GeneralizedDDIMPipeline(DiffusionPipeline):
    """Samples, inverts and interpolates with a `UNet2DModel`, which it never modifies.

    Attributes:
        precision: `auto` runs the network in half precision where the hardware has it natively.
            `fp32` is exact; `bf16` and `fp16` force a choice. The sampler's state is float32 in all.
    """

    model_cpu_offload_seq = "unet"
    precision = "auto"
    _network: Network | None = None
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
            config = model_config_of(checkpoint) if unet is None else checkpoint.model_config()
            scheduler = scheduler_in(checkpoint, config)
        source = checkpoint.weights_source if unet is None else checkpoint
        pipeline = cls(source.load_unet(**options) if unet is None else unet, scheduler)
        pipeline.register_to_config(_name_or_path=source.name)
        pipeline.precision = precision
        return pipeline

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Save with stock class names only. Plain diffusers loads the nearest stock scheduler, and we ours."""
        added = Path(save_directory, SCHEDULER_FILE)
        if isinstance(self.scheduler, CalibratedScheduler) and added.is_file():
            own = self.scheduler.config.calibrations
            if read_json(added).get("calibrations", own) != own:
                raise ValueError(f"{added} is another calibration, which would load in place of this one; move it")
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

    @property
    def classes(self) -> Classes | None:
        """A conditional model's class `numbers`, and their `names` if it has them."""
        return Classes.of_model(self.unet.config)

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
            class_labels: one class, or one for each image, by number or by name.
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
        if latents is not None and (
            latents.ndim != 4 or latents.shape[:2] != (batch_size, self.unet.config.in_channels)
        ):
            expected = f"({batch_size}, {self.unet.config.in_channels}, height, width)"
            raise ValueError(f"latents must have shape {expected}; got {tuple(latents.shape)}")
        network, scheduler = self.checked_network(), self.scheduler
        device, steps = self._device_of(network), step_count(scheduler, num_inference_steps)
        if latents is None:
            latents = randn_tensor((batch_size, *self.image_shape), generator, device, torch.float32)

        def after_step(index: int, state: Tensor) -> Tensor:
            assert callback_on_step_end is not None
            changes = callback_on_step_end(self, index, scheduler.timesteps[index], {"latents": state})
            return changes.get("latents", state) if changes else state

        def after_plan_step(index: int, step: Step) -> Tensor:
            return after_step(index, step.state)

        callback = None if callback_on_step_end is None else after_step
        start, labels = self._checked_start(latents, class_labels)
        # A callback may change the network between two steps.
        call: NetworkCall = network if callback is None else lambda *given, **named: self.network(*given, **named)
        if has_plan(scheduler):
            scheduler.set_timesteps(steps)  # for callbacks to read
            plan, follow = scheduler.make_plan(steps), None if callback is None else after_plan_step
            samples = run_plan(call, plan, start, device, labels, generator, follow, self.progress_bar)
        else:
            with to_oneself(scheduler) as scheduler:
                inputs = start.to(device), label_conditions(labels), generator
                samples = run_scheduler(call, scheduler, steps, *inputs, callback, self.progress_bar)
        self._offload(network)
        images = samples if output_type == "latent" else self._format(self.to_images(samples), output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    @torch.no_grad()
    def invert(self, images: Images, num_inference_steps: int | None = None, class_labels: Labels = None) -> Tensor:
        """The latents that `pipe(latents=..., num_inference_steps=...)` turns back into `images`.

        Pillow images are fitted to the model's channels and size. A tensor holds floats in [0, 1], or uint8.
        """
        start, labels = self._checked_start(self.to_samples(self._as_batch(images)), class_labels)
        plan, network = self.inverse_plan(num_inference_steps), self.checked_network()
        latents = run_plan(network, plan, start, self._device_of(network), labels, progress=self.progress_bar)
        self._offload(network)
        return latents

    def inverse_plan(self, num_inference_steps: int | None = None) -> Plan:
        scheduler = self.scheduler
        if not isinstance(scheduler, BaseScheduler):
            raise ValueError(
                "inversion needs a ProbabilityFlowScheduler, or a GeneralizedDDIMScheduler with eta=0; "
                f"the pipeline has a {type(scheduler).__name__}"
            )
        steps = step_count(scheduler, num_inference_steps)
        return scheduler.make_inverse_plan(steps, clips=self.needs_clipping(scheduler.make_plan(steps)))

    @torch.no_grad()
    def interpolate(
        self,
        start: Image.Image | Tensor | int,
        end: Image.Image | Tensor | int,
        num_frames: int = 8,
        num_inference_steps: int | None = None,
        class_labels: int | str | None = None,
        output_type: str = "pil",
    ) -> Any:
        """Frames along the arc between two latents, ends included. Each end is an image or a seed."""
        latents = self.latents_between(start, end, num_frames, num_inference_steps, class_labels)
        generators = shared_generators(0, num_frames)
        return self(None, num_inference_steps, generators, latents, class_labels, output_type).images

    def latents_between(
        self,
        start: Image.Image | Tensor | int,
        end: Image.Image | Tensor | int,
        num_frames: int,
        num_inference_steps: int | None = None,
        class_labels: int | str | None = None,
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

    @property
    def codec(self) -> PixelCodec:
        is_ours = isinstance(self.scheduler, BaseScheduler)
        return PixelCodec(*self.scheduler.family.pixel_range) if is_ours else PixelCodec()

    def to_images(self, samples: Tensor) -> Tensor:
        """From the network's range to [0, 1]."""
        return self.codec.decode(samples)

    def to_samples(self, images: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1], to the network's range."""
        return self.codec.encode(images)

    def _device_of(self, network: Network) -> torch.device:
        """An offloaded model runs elsewhere than it lies. Asking where takes milliseconds, and a tuned one never is."""
        return network.device if network.is_tuned else self._execution_device

    def _offload(self, network: Network) -> None:
        if not network.is_tuned:
            self.maybe_free_model_hooks()

    def _checked_start(self, start: Tensor, class_labels: Labels) -> tuple[Tensor, Tensor | None]:
        _check_size(self.unet, start.shape)
        return start.to(working_dtype(start)), self.checked_labels(class_labels, len(start))

    @torch.no_grad()
    def needs_clipping(self, plan: Plan) -> bool:
        """Whether `plan` will find this network weak, and clip most samples. It may cost one call on a few noises."""
        if not plan.clipping.inspects(plan.calls_on(torch.device("cpu"))[0]):
            return False
        network = self.network

        def probe() -> bool:
            device, indices = self._device_of(network), range(_PROBED_NOISES)
            noise = draw_noise(generators_for(0, indices, "probe"), self.image_shape).to(device) * plan.noise_scale
            call, labels = plan.calls_on(device)[0], rows_in_turn(indices, self.num_classes)
            clean = denoiser_of(network)(noise, call, label_conditions(labels)).clean
            return clipped_share(plan.clipping.bound_for(clean, call)) > 0.5

        return network.fact(("needs clipping", plan), probe)

    def checked_network(self) -> Network:
        """Refuses a calibration that was fitted to other weights, which would give poor images without a sign."""
        network = self.network
        if isinstance(self.scheduler, CalibratedScheduler):
            require_bound(self.scheduler.config, network.model, network.fact)
        return network

    def checked_labels(self, class_labels: Labels, count: int) -> Tensor | None:
        """What the network takes as the label of each of `count` images."""
        classes = self.classes
        if class_labels is None:
            if classes:
                raise ValueError(f"this model needs class_labels: {classes}")
            return None
        if isinstance(self.unet, UNet2DModel) and self.unet.class_embedding is None:
            raise ValueError("this model is not class-conditional, so it takes no class label")
        labels = classes.rows_of(class_labels) if classes else torch.atleast_1d(torch.as_tensor(class_labels))
        if len(labels) not in (1, count):
            raise ValueError(f"got {len(labels)} class labels for {count} images")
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
    is_many = (isinstance(batch, Sequence) and not isinstance(batch, str)) or getattr(batch, "shape", None)
    return len(batch) if is_many else None


def _check_size(unet: Any, shape: Sequence[int]) -> None:
    checks.whole_number("the height and width", max(shape[-2:]), 1, checks.MAX_SIDE)
    multiple = 2 ** (len(getattr(unet.config, "block_out_channels", [0])) - 1)
    if shape[-2] % multiple or shape[-1] % multiple:
        raise ValueError(f"this model needs a height and width divisible by {multiple}; got {shape[-2]}×{shape[-1]}")
