"""A set of images in a fixed order, decoded on demand, and what identifies it."""

import hashlib
import io
import os
import sys
import warnings
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddim_ext.io import pixels, tones
from ddim_ext.io.shards import key_of
from ddim_ext.models.classes import Classes, Label, listed

MAX_PIXELS = 8192 * 8192
KEY_BYTES = 32

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
PICTURE_SUFFIXES = {".heic", ".heif", *(key for key, name in Image.registered_extensions().items() if name in _FORMATS)}


class Survey(NamedTuple):
    keys: bytes
    """For each image, KEY_BYTES that decide its pixels."""
    areas: Sequence[int]
    channels: int
    sizes: Counter[tuple[int, int]]
    """How many images have each width and height."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.keys).hexdigest()[:32]


def opened(file: Path | io.BytesIO, name: object) -> Image.Image:
    """The image with its header read and checked, and its pixels not yet decoded."""
    too_large = f"{name} is past the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{name} is damaged, or not an image in a format that Pillow reads") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(too_large)
    return image


class ImageSet(ABC):
    def __init__(self, source: str, split: str | None, remarks: Sequence[str] = ()) -> None:
        self.source, self.split, self._remarks = source, split, list(remarks)

    @abstractmethod
    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Where the image is, for messages."""
        return f"{self.short_name(index)} of {self.source}"

    def short_name(self, index: int) -> str:
        """Where the image is within its set, with no local path."""
        return f"row {index}"

    @abstractmethod
    def content(self, index: int) -> bytes:
        """The image as it is stored."""

    @abstractmethod
    def labels(self, column: str) -> list[Label]: ...

    def label_source(self, column: str) -> str | None:
        """Where the labels are from, unless that is a table's column or the folder that each picture lies in."""
        return None

    def open(self, index: int) -> Image.Image:
        return self._open(index, self.content(index))

    def _open(self, index: int, content: bytes) -> Image.Image:
        return opened(io.BytesIO(content), self.name(index))

    @contextmanager
    def _decoding(self, index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{self.name(index)} is damaged: {error}") from error

    def _unscaled(self) -> Iterator[tuple[str, np.ndarray]]:
        """The values of each image that does not say where its black and white are."""
        for index in range(len(self)):
            if tones.is_unscaled(image := self.open(index)):
                with self._decoding(index):
                    values = np.asarray(image)
                yield self.name(index), values

    @cached_property
    def scale(self) -> tones.Scale:
        """One for the whole set, so that a dark image stays dark."""
        return tones.common_scale(self._unscaled())

    def pixels(self, index: int, channels: int = 3, size: tuple[int, int] | None = None) -> Tensor:
        image = self.open(index)
        scale = self.scale if tones.is_unscaled(image) else None
        with self._decoding(index):
            return pixels.to_pixels(image, channels, size, scale)

    def batch(self, indices: Sequence[int], shape: Sequence[int]) -> Tensor:
        """A uint8 batch fitted to (channels, height, width)."""
        return torch.stack([self.pixels(index, shape[0], (shape[1], shape[2])) for index in indices])

    def survey(self, indices: Sequence[int] | None = None) -> Survey:
        """Read these images' headers, or all, so that an unreadable or oversized image is refused before a long job."""
        keys, areas, sizes, is_grey = bytearray(), array("I"), Counter[tuple[int, int]](), True
        for index in range(len(self)) if indices is None else indices:
            image = self._open(index, content := self.content(index))
            key = hashlib.sha256(content)
            key.update(tones.adjustment(image, self.scale if tones.is_unscaled(image) else None).encode())
            keys += key.digest()
            areas.append(image.width * image.height)
            sizes[image.size] += 1
            is_grey = is_grey and image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return Survey(bytes(keys), areas, 1 if is_grey else 3, sizes)

    def announce(self, classes: Classes | None = None, numbers: Sequence[int] = ()) -> None:
        """Say in one line what was read. `numbers` are the images' among the model's `classes`."""
        split = "which has no splits" if self.split is None else f"split {self.split}"
        parts = [f"Read {len(self):,} image{'s' * (len(self) != 1)} from {self.source}, {split}"]
        if classes is not None:
            names = classes.names_of(numbers)
            parts.append(f"{len(names):,} class{'es' * (len(names) != 1)}: {listed(names)}")
        if os.environ.get("RANK", "0") == "0":
            line = "; ".join([*parts, *self._remarks])
            print("".join(each if each.isprintable() else " " for each in line), file=sys.stderr)

    def identity(self, survey: Survey, label_column: str, numbers: Sequence[int] | None) -> dict[str, Any]:
        """What identifies data: its pixels, and its class `numbers` where a job reads them."""
        found = {"images": survey.digest, "label_column": label_column}
        if numbers is None:
            return found
        source = self.label_source(label_column)
        return found | {"labels": key_of(list(numbers))} | ({"label_source": source} if source else {})
