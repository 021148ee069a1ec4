"""`ddim-ext invert`: the latents of real images, and their reconstructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ddim_ext.io import pixels
from ddim_ext.io.images import open_images
from ddim_ext.io.reports import labelled_rows
from ddim_ext.io.shards import Parts
from ddim_ext.io.storage import read_tensors, run_folder, write_image, write_tensors
from ddim_ext.options import InvertOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.sampler import Sampler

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
    images = open_images(options.dataset_name, options.image_column, options.split)
    count = min(len(images), options.num_images or len(images))
    sampler = Sampler(options.model, options, processes.device)
    pipe = sampler.pipe
    pipe.inverse_plan(sampler.steps)  # refuses a stochastic sampler before the folder is made
    classes = None
    if pipe.num_classes:
        own = options.class_label is None
        classes = (
            torch.tensor(images.labels(options.label_column, pipe.num_classes)[:count])
            if own
            else sampler.labels(range(count))
        )

    def labels(indices: Sequence[int]) -> Tensor | None:
        return None if classes is None else classes[list(indices)]

    def encode(indices: Sequence[int]) -> Tensor:
        return pipe.invert(images.batch(indices, pipe.image_shape), sampler.steps, labels(indices))

    data = {"images": images.survey().digest, "num_images": count, "label_column": options.label_column}
    settings = {"job": "invert", **data, **sampler.model_settings(), **sampler.sampler_settings()}
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        whole, parts = folder / "latents.safetensors", Parts(folder / "parts", "latents")
        if not processes.any(whole.exists()):
            share, make = processes.share(range(count)), partial(sampler.in_batches, work=encode, calls=sampler.steps)
            for _ in processes.counted("inverting", parts.complete(share, make), len(share)):
                pass
            processes.wait()
            if processes.is_main:
                tensors = {"latents": torch.empty(count, *pipe.image_shape)}
                for indices, latents in parts.complete(range(count), make):
                    tensors["latents"][list(indices)] = latents.cpu()
                names = {"images": [images.short_name(index) for index in range(count)]}
                write_tensors(whole, tensors if classes is None else tensors | {"class_labels": classes}, names)
            processes.wait()

        shown = range(min(count, _SHEET_IMAGES))
        originals, latents = images.batch(shown, pipe.image_shape), read_tensors(whole)[0]["latents"]

        def decode(indices: Sequence[int]) -> Tensor:
            return pipe(None, sampler.steps, None, latents[list(indices)], labels(indices), "pt").images.cpu()

        rebuilt = torch.cat([batch for _, batch in sampler.in_batches(shown, decode, sampler.calls)])
        if processes.is_main:
            parts.remove()
            sheet = labelled_rows({"original": originals, "reconstruction": pixels.quantize(rebuilt)})
            write_image(folder / "reconstructions.png", sheet)
    return InvertResult(whole, count, (rebuilt - originals / 255).square().mean().item())
