"""From any ordinary picture to a mask of the pixels to repaint."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ddim_ext.io import pixels

_FLAT = 32  # grey levels within which a brush's colour counts as one


def repainted(mask: Image.Image) -> Image.Image:
    """White where `mask` is bright. Where it is a picture with a hole erased, the hole."""
    values = pixels.to_pixels(mask, 4).int()
    colours, is_opaque = values[:3], values[3] >= 128
    brightness = colours.amax(0)
    is_bright = brightness >= (1 if brightness.max() == 1 else 128)  # a label map's white is 1
    if not is_opaque.all() and is_opaque.any():
        painted = colours[:, is_opaque]
        is_one_colour = (painted.amax(1) - painted.amin(1)).max() <= _FLAT
        is_black_and_white = ((painted < _FLAT) | (painted > 255 - _FLAT)).float().mean() > 0.95
        if not ((is_one_colour or is_black_and_white) and (is_bright & is_opaque).any()):
            return Image.fromarray((~is_opaque).numpy())
    return Image.fromarray((is_bright & is_opaque).numpy())


def fitted(region: Image.Image, picture_size: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """Stretched over a picture, and then cropped as that is. Sizes are (height, width), and the result (1, *size)."""
    height = max(size[0], region.height)
    stretched = region.convert("L").resize((max(1, round(height * picture_size[1] / picture_size[0])), height))
    return torch.from_numpy(np.array(ImageOps.fit(stretched, size[::-1], Image.Resampling.BILINEAR)) >= 128)[None]


def as_batch(masks: pixels.Images, images: pixels.Images, shape: Sequence[int]) -> Tensor:
    """A mask for each of `images`, once those are a batch of this `shape`."""
    count, size = shape[0], (shape[2], shape[3])
    if isinstance(masks, Tensor):
        planes = masks.reshape(-1, *masks.shape[-2:]) if masks.ndim < 4 else masks.amax(1)
        is_white = planes >= (128 if planes.max() > 1 else 0.5)
        regions = [Image.fromarray(each.cpu().numpy()) for each in is_white]
    else:
        regions = [repainted(each) for each in pixels.listed(masks)]
    sizes = [size] if isinstance(images, Tensor) else [pixels.upright_size(each) for each in pixels.listed(images)]
    if len(regions) not in (1, count):
        raise ValueError(f"got {len(regions)} masks for {count} images")
    pairs = [(regions[index % len(regions)], sizes[index % len(sizes)]) for index in range(count)]
    return torch.stack([fitted(*pair, size) for pair in pairs])
