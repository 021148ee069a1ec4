"""The pipeline: any `UNet2DModel` with any scheduler, on the tuned path."""

import os
from collections.abc import Callable, Sequence
from functools import partial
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
from ddim_ext.core.plans import Plan
from ddim_ext.core.tensors import working_dtype
from ddim_ext.editing import Editor, strength_for
from ddim_ext.io import masks, pixels
from ddim_ext.io.pixels import Images
from ddim_ext.models.checkpoints import (
    HUB_KEYWORDS,
    IS_LATENT,
    SCHEDULER_FILE,
    SUPERSEDES,
    Checkpoint,
    digest_of,
)
from ddim_ext.models.classes import Classes
from ddim_ext.models.codecs import Codec, LatentCodec, PixelCodec
from ddim_ext.models.guidance import Guidance, guided
from ddim_ext.models.sampling import Generators, StateCallback, following, run_plan
from ddim_ext.models.unets import label_conditions, rows_in_turn, sample_shape
from ddim_ext.runtime.network import Network
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import has_plan, step_count
from ddim_ext.schedulers.stock import nearest_stock_pipeline, run_scheduler, to_oneself
from ddim_ext.specs import default_solver, model_config_of, scheduler_in

type Labels = int | str | Sequence[int | str] | Tensor | None
type StepCallback = Callable[[GeneralizedDDIMPipeline, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]

_PROBED_NOISES = 3


class GeneralizedDDIMPipeline(DiffusionPipeline):
    """Samples, edits, inverts and interpolates with a `UNet2DModel`, which it never modifies.

    Attributes:
        precision: `auto` runs the network in the fastest one that stays close to `fp32`, which is exact.
            `bf16`, `fp16` and `int8` force a choice. The sampler's state is float32 in all.
        guidance_scale: for calls that give none. By default it is a calibration's own, or else 1, which is no guidance.
        null_class: the class that stands for none, in a model that does not record one.
    """

    model_cpu_offload_seq = "unet"
    precision = "auto"
    guidance_scale: float | None = None
    null_class: int | str | None = None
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
    ) -> GeneralizedDDIMPipeline:
        """Load a Hub id or a folder. Other keywords, such as `revision` or `dtype`, mean what they do in diffusers.

        A checkpoint saved with a scheduler of ours keeps it. Any other gets `ProbabilityFlowScheduler`.
        """
        hub_options = {key: options.pop(key) for key in HUB_KEYWORDS if key in options}
        checkpoint = Checkpoint(pretrained_model_name_or_path, **hub_options)
        if scheduler is None:
            config = model_config_of(checkpoint) if unet is None else checkpoint.model_config()
            scheduler = scheduler_in(checkpoint, config)
        source = checkpoint.weights_source if unet is None else checkpoint
        unet = source.load_unet(**options) if unet is None else unet
        pipeline = (
            LatentPipeline(source.load_autoencoder(**options), unet, scheduler)
            if source.is_latent
            else cls(unet, scheduler)
        )
        pipeline.register_to_config(_name_or_path=source.name)
        pipeline.precision = precision
        return pipeline

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Save with stock class names only. Plain diffusers loads the nearest stock scheduler, and we ours."""
        stock = nearest_stock_pipeline(self.unet, self.scheduler, self.autoencoder)
        if (earlier := Path(save_directory, SCHEDULER_FILE)).is_file():
            stock.register_to_config(**{SUPERSEDES: digest_of(earlier)})
        stock.save_pretrained(str(save_directory), *args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_network": None}  # prepacked weights cannot be copied, and are rebuilt on use

    def to(self, *args: Any, **options: Any) -> GeneralizedDDIMPipeline:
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
    def autoencoder(self) -> Any:
        return getattr(self, "vqvae", None)

    @property
    def codec(self) -> Codec:
        if self.autoencoder is not None:
            return LatentCodec(self.autoencoder)
        is_ours = isinstance(self.scheduler, BaseScheduler)
        return PixelCodec(*self.scheduler.family.pixel_range) if is_ours else PixelCodec()

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the noise."""
        return sample_shape(self.unet.config)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The same of a picture."""
        return self.codec.image_shape(self.sample_shape)

    def sample_shape_for(self, height: int | None, width: int | None) -> tuple[int, int, int]:
        (channels, *own), reduction = self.sample_shape, self.codec.reduction
        sides = [side or usual * reduction for side, usual in zip((height, width), own, strict=True)]
        _check_size(self.unet, sides, reduction)
        return channels, sides[0] // reduction, sides[1] // reduction

    @property
    def classes(self) -> Classes | None:
        """A conditional model's class `numbers`, and their `names` if it has them."""
        classes = Classes.of_model(self.unet.config)
        return classes and classes.with_null(self.null_class)

    @property
    def num_classes(self) -> int | None:
        return len(classes) if (classes := self.classes) else None

    def guidance(self, scale: float | None = None) -> Guidance | None:
        """None where there is none."""
        scales = scale, self.guidance_scale, self.scheduler.config.get("guidance_scale"), 1
        checks.number("guidance_scale", scale := next(each for each in scales if each is not None), 0, 1000)
        if scale == 1:
            return None
        classes = self.classes
        if classes is None or classes.null_row is None:
            lack = (
                "is not class-conditional"
                if classes is None
                else "has no null class; if it was trained with one, name it with null_class"
            )
            raise ValueError(f"guidance_scale={scale} needs a model with a null class, and this one {lack}")
        return Guidance(float(scale), classes.null_row)

    def scheduler_at(self, guidance: Guidance | None) -> Any:
        """A calibration gives way to the default solver at another guidance than its own."""
        is_calibration = isinstance(self.scheduler, CalibratedScheduler)
        return self.scheduler.for_guidance(guidance.scale if guidance else 1) if is_calibration else self.scheduler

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
        *,
        guidance_scale: float | None = None,
        image: Images | None = None,
        strength: float | None = None,
        mask_image: Images | None = None,
        source_labels: Labels = None,
    ) -> Any:
        """Make images, or edit them.

        Args:
            batch_size: by default, as many as there are images, latents, generators or labels, or else 1.
            num_inference_steps: by default the scheduler's own count if it has one, or else 20.
            generator: one for the batch, or a list with one for each image.
            latents: unit Gaussian noise to start from, or the result of `invert`.
            class_labels: one class, or one for each image, by number or by name.
            output_type: `pil`; `pt` or `np` for floats in [0, 1]; `latent` for the unclamped last state.
            callback_on_step_end: called as `(pipe, index, timestep, {"latents": state})`. It may return
                that dictionary with other latents.
            guidance_scale: above 1, images follow their class more closely. Each call is then two passes.
            image: pictures to edit, as `invert` takes them.
            strength: how far they are noised, from 0 to 1. By default 0.5, or 1 with a mask or `source_labels`.
            mask_image: white where they are to be repainted.
            source_labels: their present classes. They are then inverted under those, and not noised.
        """
        checks.one_of("output_type", output_type, ("pil", "pt", "np", "latent"))
        pictures = None if image is None else pixels.as_batch(image, self.image_shape)
        batch_size = _batch_size(batch_size, generator, pictures, latents, class_labels)
        network, guidance = self.checked_network(), self.guidance(guidance_scale)
        device, steps = self._device_of(network), step_count(self.scheduler, num_inference_steps)
        scheduler, labels = self.scheduler_at(guidance), self.checked_labels(class_labels, batch_size)

        def after_step(index: int, timestep: Tensor, state: Tensor) -> Tensor:
            assert callback_on_step_end is not None
            changes = callback_on_step_end(self, index, timestep, {"latents": state})
            return changes.get("latents", state) if changes else state

        callback = None if callback_on_step_end is None else after_step
        # A callback may change the network between two steps.
        call: NetworkCall = network if callback is None else lambda *given, **named: self.network(*given, **named)
        if image is None or pictures is None:
            if not (strength is mask_image is source_labels is None):
                raise ValueError("strength, mask_image and source_labels need an image to edit")
            start = self._start(latents, batch_size, generator, device)
            samples = self._sample(call, scheduler, steps, start, device, labels, guidance, generator, callback)
            decode = partial(self.to_images, samples)
        else:
            if latents is not None:
                raise ValueError("give an image or latents, not both")
            _check_size(self.unet, pictures.shape, self.codec.reduction)
            pictures = pictures.to(device, working_dtype(pictures)).expand(batch_size, -1, -1, -1)
            mask = None if mask_image is None else masks.as_batch(mask_image, image, pictures.shape).to(device)
            strength, source = strength_for(strength, not (mask_image is source_labels is None)), None
            if source_labels is not None:
                source = partial(call, class_labels=self.checked_labels(source_labels, batch_size))
            editor = Editor(
                scheduler,
                self._solver(),
                self.codec,
                steps,
                generator,
                None,
                callback,
                self.progress_bar,
                self.needs_clipping,
            )
            samples = editor.samples(
                partial(guided(call, guidance), **label_conditions(labels)), pictures, strength, mask, source
            )
            decode = partial(editor.pictures, pictures, samples, strength, mask)
        images = samples if output_type == "latent" else _formatted(decode(), output_type)
        self._offload(network)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def _start(self, latents: Tensor | None, count: int, generator: Generators, device: torch.device) -> Tensor:
        if latents is None:
            latents = randn_tensor((count, *self.sample_shape), generator, device, torch.float32)
        elif latents.ndim != 4 or latents.shape[:2] != (count, self.unet.config.in_channels):
            expected = f"({count}, {self.unet.config.in_channels}, height, width)"
            raise ValueError(f"latents must have shape {expected}; got {tuple(latents.shape)}")
        _check_size(self.unet, latents.shape)
        return latents.to(working_dtype(latents))

    def _sample(
        self,
        network: NetworkCall,
        scheduler: Any,
        steps: int,
        start: Tensor,
        device: torch.device,
        labels: Tensor | None,
        guidance: Guidance | None,
        generator: Generators,
        callback: StateCallback | None,
    ) -> Tensor:
        if has_plan(scheduler):
            scheduler.set_timesteps(steps)  # for callbacks to read
            plan = scheduler.make_plan(steps)
            return run_plan(
                network, plan, start, device, labels, generator, following(plan, callback), self.progress_bar, guidance
            )
        with to_oneself(scheduler) as own:
            inputs = start.to(device), label_conditions(labels), generator
            return run_scheduler(guided(network, guidance), own, steps, *inputs, callback, self.progress_bar)

    def _solver(self) -> ProbabilityFlowScheduler:
        if isinstance(self.scheduler, BaseScheduler):
            return self.scheduler.derived(ProbabilityFlowScheduler.default_for)
        return default_solver({**self.scheduler.config, IS_LATENT: self.autoencoder is not None})

    @torch.no_grad()
    def invert(self, images: Images, num_inference_steps: int | None = None, class_labels: Labels = None) -> Tensor:
        """The latents that `pipe(latents=..., num_inference_steps=...)` turns back into `images`.

        Pillow images are fitted to the model's channels and size. A tensor holds floats in [0, 1], or uint8.
        """
        start = self.to_samples(pixels.as_batch(images, self.image_shape))
        _check_size(self.unet, start.shape)
        plan, network = self.inverse_plan(num_inference_steps), self.checked_network()
        inputs = start.to(working_dtype(start)), self._device_of(network), self.checked_labels(class_labels, len(start))
        latents = run_plan(network, plan, *inputs, progress=self.progress_bar, guidance=self.guidance())
        self._offload(network)
        return latents

    def inverse_plan(self, num_inference_steps: int | None = None) -> Plan:
        scheduler = self.scheduler
        if not isinstance(scheduler, BaseScheduler):
            raise ValueError(
                "inversion needs a ProbabilityFlowScheduler, or a GeneralizedDDIMScheduler with eta=0; "
                f"the pipeline has a {type(scheduler).__name__}"
            )
        forward = scheduler.make_plan(step_count(scheduler, num_inference_steps))
        return scheduler.make_inverse_plan(forward, self.needs_clipping(forward))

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
            draw_noise(generators_for(each, [0]), self.sample_shape)
            if isinstance(each, int)
            else self.invert(each, num_inference_steps, class_labels).cpu()
            for each in (start, end)
        )
        if len(first) != 1 or len(last) != 1:
            raise ValueError("each end of an interpolation is one image or one seed")
        return slerp(first[0], last[0], torch.linspace(0, 1, num_frames))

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

    @torch.no_grad()
    def needs_clipping(self, plan: Plan) -> bool:
        """Whether `plan` will find this network weak, and clip most samples. It may cost one call on a few noises."""
        if not plan.clipping.inspects(plan.calls_on(torch.device("cpu"))[0]):
            return False
        network = self.network

        def probe() -> bool:
            device, indices = self._device_of(network), range(_PROBED_NOISES)
            noise = draw_noise(generators_for(0, indices, "probe"), self.sample_shape).to(device) * plan.noise_scale
            call, labels = plan.calls_on(device)[0], rows_in_turn(indices, self.num_classes)
            clean = denoiser_of(network)(noise, call, label_conditions(labels)).clean
            return clipped_share(plan.clipping.bound_for(clean, call)) > 0.5

        return network.fact(("needs clipping", plan), probe)

    def checked_network(self) -> Network:
        """Refuses a calibration that was fitted to another network."""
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


class LatentPipeline(GeneralizedDDIMPipeline):
    """The same for an `LDMPipeline`'s parts. Pictures go in and come out, and `latents` are the autoencoder's."""

    model_cpu_offload_seq = "unet->vqvae"

    def __init__(self, vqvae: Any, unet: UNet2DModel, scheduler: SchedulerMixin) -> None:
        super().__init__(unet, scheduler)
        channels = vqvae.config.get("vq_embed_dim") or vqvae.config.latent_channels
        if channels != unet.config.in_channels:
            raise ValueError(
                f"the autoencoder has {channels} latent channels, and the unet takes {unet.config.in_channels}"
            )
        self.register_modules(vqvae=vqvae)


def pipeline_of(unet: UNet2DModel, scheduler: Any, autoencoder: Any = None) -> GeneralizedDDIMPipeline:
    return (
        GeneralizedDDIMPipeline(unet, scheduler)
        if autoencoder is None
        else LatentPipeline(autoencoder, unet, scheduler)
    )


def _formatted(images: Tensor, output_type: str) -> Any:
    if output_type == "pil":
        return [pixels.to_pil(image) for image in pixels.quantize(images)]
    return images.permute(0, 2, 3, 1).cpu().numpy() if output_type == "np" else images


def _batch_size(
    given: int | None, generator: Generators, pictures: Tensor | None, latents: Tensor | None, labels: Labels
) -> int:
    several = pictures if pictures is not None and len(pictures) > 1 else None  # one picture serves any number
    count = next(filter(None, map(_length, (several, latents, generator, labels))), 1) if given is None else given
    checks.whole_number("batch_size", count, 1)
    for name, batch in (("generators", generator), ("pictures", several)):
        if _length(batch) not in (None, count):
            raise ValueError(f"got {_length(batch)} {name} for {count} images")
    return count


def _length(batch: Any) -> int | None:
    is_many = (isinstance(batch, Sequence) and not isinstance(batch, str)) or getattr(batch, "shape", None)
    return len(batch) if is_many else None


def _check_size(unet: Any, shape: Sequence[int], reduction: int = 1) -> None:
    checks.whole_number("the height and width", max(shape[-2:]), 1, checks.MAX_SIDE)
    multiple = reduction * 2 ** (len(getattr(unet.config, "block_out_channels", [0])) - 1)
    if shape[-2] % multiple or shape[-1] % multiple:
        raise ValueError(f"this model needs a height and width divisible by {multiple}; got {shape[-2]}×{shape[-1]}")
