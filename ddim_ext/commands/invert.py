"""`ddim-ext invert`: the latents of real images, and their reconstructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ddim_ext.data.sources import open_images
from ddim_ext.io import pixels
from ddim_ext.io.reports import labelled_rows
from ddim_ext.io.runs import run_folder
from ddim_ext.io.shards import Parts
from ddim_ext.io.storage import read_tensors, write_image, write_tensors
from ddim_ext.options import InvertOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_unet_sampler

_SHEET_IMAGES = 16


@dataclass
class InvertResult:
    latents_file: Path
    num_images: int
    mse: float
    """Of the round trip on [0, 1], for the images on the sheet."""

    def __str__(self) -> str:
        shown = min(self.num_images, _SHEET_IMAGES)
        return f"{self.num_images} latents in {self.latents_file}; round-trip MSE {self.mse:.2g} on the first {shown}"


@job(InvertOptions)
def invert(options: InvertOptions) -> InvertResult:
    """Save `latents.safetensors`, and a sheet of the first originals beside their reconstructions."""
    processes = Processes(options.device)
    images = open_images(options.dataset_name, options)
    count = min(len(images), options.num_images or len(images))
    sampler = open_unet_sampler(options.model, options, processes.device)
    pipe = sampler.pipe
    pipe.inverse_plan(sampler.steps)  # refuses a stochastic sampler before the folder is made
    survey, classes = images.survey(), sampler.classes
    reads_labels = classes is not None and options.class_label is None
    numbers = sampler.labels(range(count))
    if classes and reads_labels:
        numbers = classes.match(images.labels(options.label_column)[:count], images.source)
    images.announce(classes, numbers or ())

    def labels(indices: Sequence[int]) -> list[int] | None:
        return numbers and [numbers[index] for index in indices]

    def encode(indices: Sequence[int]) -> Tensor:
        return pipe.invert(images.batch(indices, pipe.image_shape), sampler.steps, labels(indices))

    data = images.identity(survey, options.label_column, numbers if reads_labels else None) | {"num_images": count}
    settings = {"job": "invert", **data, **sampler.model_settings(), **sampler.sampler_settings()}
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        whole, parts = folder / "latents.safetensors", Parts(folder / "parts", "latents")
        names = {"images": [images.short_name(index) for index in range(count)]}
        if not processes.any(whole.exists()):
            share, make = processes.share(range(count)), partial(sampler.in_batches, work=encode, calls=sampler.steps)
            for _ in processes.counted("inverting", parts.complete(share, make), len(share)):
                pass
            processes.wait()
            if processes.is_main:
                tensors = {"latents": torch.empty(count, *pipe.sample_shape)}
                for indices, latents in parts.complete(range(count), make):
                    tensors["latents"][list(indices)] = latents.cpu()
                write_tensors(whole, tensors | ({"class_labels": torch.tensor(numbers)} if numbers else {}), names)
            processes.wait()

        shown = range(min(count, _SHEET_IMAGES))
        saved, saved_names = read_tensors(whole)
        originals, latents = images.batch(shown, pipe.image_shape), saved["latents"]

        def decode(indices: Sequence[int]) -> Tensor:
            return pipe(None, sampler.steps, None, latents[list(indices)], labels(indices), "pt").images.cpu()

        rebuilt = torch.cat([batch for _, batch in sampler.in_batches(shown, decode, sampler.calls)])
        if processes.is_main:
            parts.remove()
            if saved_names != names:  # the same images, under other names
                write_tensors(whole, saved, names)
            sheet = labelled_rows({"original": originals, "reconstruction": pixels.quantize(rebuilt)})
            write_image(folder / "reconstructions.png", sheet)
    return InvertResult(whole, count, (rebuilt - originals / 255).square().mean().item())
