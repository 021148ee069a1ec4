"""What a `UNet2DModel` takes: its sample shape and its class labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks


def sample_shape(unet_config: Any) -> tuple[int, int, int]:
    """Channels, height and width."""
    size = unet_config.sample_size
    if size is None:
        raise ValueError("the model's config has no sample_size; set it, or pass latents")
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    for side in (height, width):
        checks.whole_number("each side in the model's sample_size", side, 1, checks.MAX_SIDE)
    return unet_config.in_channels, height, width


def rows_in_turn(indices: Sequence[int], num_classes: int | None) -> Tensor | None:
    """The row of the class embedding for each image, where no class is asked for."""
    return torch.tensor(indices) % num_classes if num_classes else None


def label_conditions(labels: Tensor | None) -> dict[str, Tensor]:
    return {} if labels is None else {"class_labels": labels}
