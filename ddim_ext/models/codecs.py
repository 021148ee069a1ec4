"""Between pictures and a model's samples."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PixelCodec:
    """For a model whose samples are pixels, with black at `low` and white at `high`."""

    low: float = -1
    high: float = 1

    def encode(self, images: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1]."""
        images = images / 255 if images.dtype == torch.uint8 else images
        return images * (self.high - self.low) + self.low

    def decode(self, samples: Tensor) -> Tensor:
        """To floats in [0, 1]."""
        return ((samples - self.low) / (self.high - self.low)).clamp(0, 1)
