"""Images at a network's size. A large one is decoded once, and then read from a cache on disk."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.constants import HF_ASSETS_CACHE
from torch import Tensor

from ddim_ext.data.images import KEY_BYTES, ImageSet, Survey
from ddim_ext.io.storage import atomic

logger = logging.getLogger(__name__)

_SMALLEST_CACHED_AREA = 128 * 128  # below which decoding costs little more than opening another file


class FittedImages:
    def __init__(self, images: ImageSet, survey: Survey, shape: tuple[int, int, int]) -> None:
        self._images, self._survey, self._shape = images, survey, shape
        self._cached_above = max(_SMALLEST_CACHED_AREA, 4 * shape[1] * shape[2])
        self._folder = Path(HF_ASSETS_CACHE, "ddim-ext", "fitted", "x".join(map(str, shape)))
        self._can_write = True

    def batch(self, indices: Sequence[int]) -> Tensor:
        return torch.stack([self._pixels(index) for index in indices])

    def _pixels(self, index: int) -> Tensor:
        channels, height, width = self._shape
        if self._survey.areas[index] <= self._cached_above:
            return self._images.pixels(index, channels, (height, width))
        key = self._survey.keys[index * KEY_BYTES : (index + 1) * KEY_BYTES]
        path = self._folder / key[:1].hex() / key[1:16].hex()
        with suppress(OSError, ValueError):  # it is not there yet, or was cut short
            return torch.from_numpy(np.fromfile(path, np.uint8).reshape(self._shape))
        pixels = self._images.pixels(index, channels, (height, width))
        if self._images.survey([index]).keys != key:
            raise ValueError(f"{self._images.name(index)} changed during the run")
        if self._can_write:
            self._write(path, pixels)
        return pixels

    def _write(self, path: Path, pixels: Tensor) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as partial:
                partial.write_bytes(pixels.numpy().tobytes())
        except OSError as error:
            logger.warning("Large images will be decoded at every use: %s", error)
            self._can_write = False
