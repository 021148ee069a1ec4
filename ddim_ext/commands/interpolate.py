"""`ddim-ext interpolate`: a strip and a GIF of the path between two images or seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ddim_ext.core.noise import shared_generators
from ddim_ext.data.sources import open_images
from ddim_ext.io import pixels
from ddim_ext.io.runs import run_folder
from ddim_ext.io.storage import write_image
from ddim_ext.options import InterpolateOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_unet_sampler

_GIF_HEIGHT = 256


@dataclass
class InterpolateResult:
    strip: Path
    animation: Path

    def __str__(self) -> str:
        return f"Wrote {self.strip} and {self.animation}"


@job(InterpolateOptions)
def interpolate(options: InterpolateOptions) -> InterpolateResult:
    """Write `strip.png`, and `animation.gif`, which plays there and back."""
    processes = Processes(options.device)
    sampler = open_unet_sampler(options.model, options, processes.device)
    pipe = sampler.pipe
    (start, start_id), (end, end_id) = (_read_end(str(each), pipe.image_shape) for each in (options.start, options.end))
    label = next(iter(sampler.labels([0]) or ()), None)
    latents = pipe.latents_between(start, end, options.num_frames, sampler.steps, label)

    def decode(indices: Sequence[int]) -> Tensor:
        generators = shared_generators(options.seed, len(indices))
        return pixels.quantize(pipe(None, sampler.steps, generators, latents[list(indices)], label, "pt").images)

    path = {"start": start_id, "end": end_id, "num_frames": options.num_frames}
    settings = {"job": "interpolate", **path, **sampler.model_settings(), **sampler.sampler_settings()}
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        result = InterpolateResult(folder / "strip.png", folder / "animation.gif")
        if processes.is_main:
            batches = sampler.in_batches(range(options.num_frames), decode, sampler.calls)
            frames = torch.cat([batch for _, batch in processes.progress("interpolating", batches, unit="batch")])
            write_image(result.strip, pixels.tile([frames]))
            first, *rest = map(_gif_frame, frames)
            write_image(result.animation, first, save_all=True, append_images=rest + rest[-2::-1], duration=100, loop=0)
    return result


def _gif_frame(frame: Tensor) -> Image.Image:
    """Enlarged after its palette is chosen, which is slow on many pixels."""
    small = pixels.tile([[frame]], cell_height=1).quantize()
    zoom = max(1, _GIF_HEIGHT // small.height)
    return small.resize((small.width * zoom, small.height * zoom), Image.Resampling.NEAREST)


def _read_end(text: str, shape: tuple[int, int, int]) -> tuple[Tensor | int, str]:
    """A seed or an image's pixels, and what identifies it."""
    if Path(text).expanduser().is_file():
        images = open_images(text)
        return images.batch([0], shape), images.survey().digest
    if not text.isdecimal():
        raise ValueError(f"{text} is neither an image file nor a seed")
    return int(text), text
