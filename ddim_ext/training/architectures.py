"""A new `UNet2DModel` that suits a data set."""

import logging
import statistics
from dataclasses import replace
from typing import Any

import torch
from diffusers import UNet2DModel

from ddim_ext.data.images import ImageSet, Survey
from ddim_ext.models.classes import Classes
from ddim_ext.options import TrainOptions

logger = logging.getLogger(__name__)

_WIDTHS = {"tiny": (16, 32, 32), "small": (32, 64, 64), "base": (128, 256, 256, 256)}
_LARGEST_DEFAULT_SIDE = 256
_MOST_ATTENDED_PIXELS = 64 * 64


def new_unet(images: ImageSet, survey: Survey, options: TrainOptions, has_null_class: bool = True) -> Any:
    height, width = (options.resolution,) * 2 if options.resolution else _natural_size(images, survey)
    # Halve while both sides allow it: through the size's own widths, and on down to about 8 pixels.
    wanted, widths = _WIDTHS[options.model_size], [_WIDTHS[options.model_size][0]]
    while height % (factor := 2 ** len(widths)) == width % factor == 0 and (
        len(widths) < len(wanted) or min(height, width) // factor >= 8
    ):
        widths.append(wanted[min(len(widths), len(wanted) - 1)])
    is_base = options.model_size == "base"
    attends = [is_base and 8 < min(height, width) // 2**level <= 16 for level in range(len(widths))]
    # Attention costs the square of its pixels, and an odd side leaves the innermost level large.
    has_small_middle = height * width // 4 ** (len(widths) - 1) <= _MOST_ATTENDED_PIXELS
    if not has_small_middle:
        logger.warning(
            "A UNet halves %d pixels only %d times; a multiple of 32 learns shapes better", height, len(widths) - 1
        )
    classes = Classes.of_data(images.labels(options.label_column)) if options.class_conditional else None
    if classes is not None and len(classes) < 2:
        raise ValueError(f"class_conditional needs two or more classes, and {images.source} has only {classes}")
    if classes and has_null_class:
        classes = replace(classes, null_row=len(classes))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        unet = UNet2DModel(
            sample_size=height if height == width else (height, width),
            in_channels=survey.channels,
            out_channels=survey.channels,
            block_out_channels=widths,
            layers_per_block=2 if is_base else 1,
            norm_num_groups=32 if is_base else 8,
            attention_head_dim=None,
            dropout=0.1 if is_base else 0.0,
            down_block_types=["AttnDownBlock2D" if each else "DownBlock2D" for each in attends],
            up_block_types=["AttnUpBlock2D" if each else "UpBlock2D" for each in reversed(attends)],
            add_attention=has_small_middle,
            num_class_embeds=len(classes) + has_null_class if classes else None,
        )
    unet.register_to_config(**classes.config if classes else {})
    return unet


def _natural_size(images: ImageSet, survey: Survey) -> tuple[int, int]:
    """The images' one size if a UNet can halve it twice, or else a square near their typical shorter side."""
    _, height, width = images.pixels(0).shape
    if len(survey.sizes) == 1 and max(height, width) <= _LARGEST_DEFAULT_SIDE and height % 4 == width % 4 == 0:
        return height, width
    typical = statistics.median_low(min(size) for size in survey.sizes.elements())
    side = min(_LARGEST_DEFAULT_SIDE, max(8, typical - typical % 8))
    return side, side
