"""Between Pillow images, 8-bit tensors and the network's samples."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ddim_ext.io import tones

type Images = Image.Image | Sequence[Image.Image] | Tensor

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def mode_for(channels: int) -> str:
    if channels not in MODES:
        raise ValueError(f"an image has 1 to 4 channels, and this model has {channels}; use output_type='pt'")
    return MODES[channels]


def to_pixels(
    image: Image.Image, channels: int = 3, size: tuple[int, int] | None = None, scale: tones.Scale | None = None
) -> Tensor:
    """The image as a viewer shows it, as a uint8 tensor (channels, height, width).

    `size` is (height, width): resized to cover it, then centre-cropped. `scale` is for values that have none.
    """
    mode, scale = mode_for(channels), scale or tones.scale_of(image)
    image = ImageOps.exif_transpose(image)
    image = Image.fromarray(tones.to_8_bit(np.asarray(image), scale)) if scale else tones.in_srgb(image)
    if image.has_transparency_data and not mode.endswith("A"):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    if size is not None and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def as_batch(images: Images, shape: Sequence[int]) -> Tensor:
    """Floats in [0, 1]. Pillow images are fitted to this (channels, height, width), and a tensor keeps its size."""
    channels, height, width = shape
    if not isinstance(images, Tensor):
        return torch.stack([to_pixels(image, channels, (height, width)) for image in listed(images)]) / 255
    batch = images[None] if images.ndim == 3 else images
    if batch.ndim != 4 or batch.shape[1] != channels:
        raise ValueError(f"images must have shape (count, {channels}, height, width); got {tuple(images.shape)}")
    if batch.dtype != torch.uint8 and not (batch.min() >= 0 and batch.max() <= 1):
        raise ValueError("a tensor of images must be uint8, or hold floats in [0, 1]")
    return batch / 255 if batch.dtype == torch.uint8 else batch


def listed(images: Any) -> list[Image.Image]:
    found = list(images) if isinstance(images, Iterable) else [images]
    if not found or not all(isinstance(image, Image.Image) for image in found):
        raise ValueError("images must be one or more Pillow images, or a tensor")
    return found


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width, as a viewer shows it."""
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
    return image.size if is_turned else image.size[::-1]


def quantize(images: Tensor) -> Tensor:
    """From [0, 1] to uint8 on the CPU."""
    pixels = (images * 255).round().cpu()
    if not pixels.isfinite().all():
        raise ValueError("the network gave values that are not finite; check its weights, or try precision fp32")
    return pixels.to(torch.uint8)


def to_pil(pixels: Tensor) -> Image.Image:
    mode_for(len(pixels))
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(-1).numpy())


def square_sheet(images: Sequence[Tensor] | Tensor) -> Image.Image:
    columns = math.ceil(math.sqrt(len(images)))
    return tile([images[start : start + columns] for start in range(0, len(images), columns)])


def tile(rows: Sequence[Sequence[Tensor] | Tensor], cell_height: int = 96) -> Image.Image:
    """Rows of uint8 images on one sheet. Small images are enlarged without smoothing."""
    height, width = rows[0][0].shape[1:]
    zoom, gap = max(1, cell_height // height), 2
    height, width = height * zoom, width * zoom
    sheet = Image.new("RGB", (max(map(len, rows)) * (width + gap) - gap, len(rows) * (height + gap) - gap), "white")
    for y, row in enumerate(rows):
        for x, pixels in enumerate(row):
            cell = to_pil(pixels).resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(cell, (x * (width + gap), y * (height + gap)))
    return sheet
