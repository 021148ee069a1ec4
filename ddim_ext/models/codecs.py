"""Between pictures and a model's samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class PixelCodec:
    """For a model whose samples are pixels, with black at `low` and white at `high`."""

    low: float = -1
    high: float = 1
    reduction: ClassVar[int] = 1

    def image_shape(self, sample_shape: Sequence[int]) -> tuple[int, int, int]:
        return sample_shape[0], sample_shape[1], sample_shape[2]

    def encode(self, images: Tensor) -> Tensor:
        """From uint8, or floats in [0, 1]."""
        images = images / 255 if images.dtype == torch.uint8 else images
        return images * (self.high - self.low) + self.low

    def decode(self, samples: Tensor) -> Tensor:
        """To floats in [0, 1]."""
        return ((samples - self.low) / (self.high - self.low)).clamp(0, 1)


@dataclass(frozen=True)
class LatentCodec:
    """For a model whose samples are an autoencoder's latents. An encoding is the mean, with no noise."""

    autoencoder: Any

    @property
    def reduction(self) -> int:
        """Pixels along each side of a latent."""
        return 2 ** (len(self.autoencoder.config.block_out_channels) - 1)

    def image_shape(self, sample_shape: Sequence[int]) -> tuple[int, int, int]:
        return self.autoencoder.config.in_channels, sample_shape[-2] * self.reduction, sample_shape[-1] * self.reduction

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        model, config = self.autoencoder, self.autoencoder.config
        encoded = model.encode(PixelCodec().encode(images.to(model.device)).to(model.dtype))
        latents = encoded.latents if hasattr(encoded, "latents") else encoded.latent_dist.mode()
        return (latents.float() - (config.get("shift_factor") or 0)) * config.scaling_factor

    def decode(self, samples: Tensor) -> Tensor:
        model, config = self.autoencoder, self.autoencoder.config
        latents = samples / config.scaling_factor + (config.get("shift_factor") or 0)
        return PixelCodec().decode(model.decode(latents.to(model.dtype)).sample.float())


type Codec = PixelCodec | LatentCodec
