"""`ddim-ext edit`: image-to-image, inpainting and editing by inversion."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ddim_ext.data.images import ImageSet
from ddim_ext.data.sources import open_images
from ddim_ext.editing import strength_for
from ddim_ext.io import masks, pixels, reports
from ddim_ext.io.numbered import image_path, write_missing
from ddim_ext.io.runs import run_folder
from ddim_ext.io.shards import Rows, key_of
from ddim_ext.io.storage import write_text
from ddim_ext.options import DataOptions, EditOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler

_SHEET_IMAGES = 12


@dataclass
class EditResult:
    output_dir: Path
    num_images: int
    num_new: int

    def __str__(self) -> str:
        return f"{self.num_images} edited images ({self.num_new} new) in {self.output_dir}"


@job(EditOptions)
def edit(options: EditOptions) -> EditResult:
    """Write a numbered PNG for each picture, `sources.csv` with the picture that each came from, and a sheet."""
    source = options.source_prompt if options.source_class is None else options.source_class
    strength = strength_for(options.strength, not (options.mask is source is None))
    if options.mask is not None and source is None and not (options.scheduler is options.eta is None):
        raise ValueError("inpainting has a sampler of its own; leave out scheduler and eta")
    processes, images = Processes(options.device), open_images(options.images, options)
    count, survey = min(len(images), options.num_images or len(images)), images.survey()
    regions = None if options.mask is None else _Masks(options.mask, images, count)
    sampler = open_sampler(options.model, options, processes.device)
    shape, classes = sampler.image_shape, sampler.classes
    pixels.mode_for(shape[0])
    numbers, reads_labels = sampler.labels(range(count)), classes is not None and options.class_label is None
    if classes and reads_labels:
        numbers = classes.match(images.labels(options.label_column)[:count], images.source)
    images.announce(classes, numbers or ())

    def work(indices: Sequence[int]) -> Tensor:
        mask = None if regions is None else regions.batch(indices, shape[1:])
        labels = numbers and [numbers[index] for index in indices]
        return sampler.edited(indices, images.batch(indices, shape), mask, strength, labels, source)

    def make(indices: Sequence[int]) -> Rows:
        return sampler.in_batches(indices, work, sampler.calls * (1 if source is None else 2))

    settings = {
        "job": "edit",
        "strength": strength,
        "source": source,
        "mask": regions and regions.identity,
        "num_images": count,
    }
    settings |= images.identity(survey, options.label_column, numbers if reads_labels else None)
    settings |= sampler.model_settings() | sampler.sampler_settings()
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        new = write_missing(folder, processes, count, "editing", make)
        if processes.is_main:
            names = [
                {"file": image_path(folder, index).name, "source": images.short_name(index)} for index in range(count)
            ]
            write_text(folder / "sources.csv", reports.csv_table(names))
            shown = range(min(count, _SHEET_IMAGES))
            edited = [pixels.to_pixels(Image.open(image_path(folder, index))) for index in shown]
            sheet = reports.labelled_rows({"original": images.batch(shown, shape), "edited": edited})
            write_text(folder / "contact_sheet.svg", reports.as_svg(sheet))
    return EditResult(folder, count, new)


class _Masks:
    """One mask for every picture, or one for each, found by its name."""

    def __init__(self, source: Path, images: ImageSet, count: int) -> None:
        self._images, self._masks = images, open_images(source, DataOptions(split="all"))
        self._chosen = [0] * count if len(self._masks) == 1 else self._paired(count)
        self.identity = key_of([self._masks.survey().digest, self._chosen])
        self._region = lru_cache(1)(lambda number: masks.repainted(self._masks.open(number)))

    def _paired(self, count: int) -> list[int]:
        def stem(images: ImageSet, index: int) -> str:
            return posixpath.splitext(images.short_name(index))[0].removesuffix("_mask")

        known = {stem(self._masks, number): number for number in range(len(self._masks))}
        if lacking := [index for index in range(count) if stem(self._images, index) not in known]:
            raise ValueError(f"{self._masks.source} has no mask named as {self._images.short_name(lacking[0])}")
        return [known[stem(self._images, index)] for index in range(count)]

    def batch(self, indices: Sequence[int], size: Any) -> Tensor:
        sizes = [pixels.upright_size(self._images.open(index)) for index in indices]
        return torch.stack(
            [
                masks.fitted(self._region(self._chosen[index]), own, size)
                for index, own in zip(indices, sizes, strict=True)
            ]
        )
