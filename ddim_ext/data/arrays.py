"""Images in NumPy files, each of shape (count, height, width), with any channels second or last."""

import math
import posixpath
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from PIL import Image

from ddim_ext.data.folder_labels import folder_labels
from ddim_ext.data.images import MAX_PIXELS, ImageSet
from ddim_ext.data.listing import File
from ddim_ext.data.splits import Place
from ddim_ext.io import tones
from ddim_ext.models.classes import Label, label_of

_CHANNELS = (1, 3, 4)
_USUAL_LABELS = re.compile(r"(?<![a-z])(y|arr_1|labels?|targets?|class(es)?)(?![a-z]|_names?)", re.IGNORECASE)


def _mapped(file: File) -> np.ndarray:
    try:
        return np.load(file.path, mmap_mode="r")
    except (EOFError, ValueError) as error:
        if "Python objects" in str(error):  # which only unpickling would read
            return np.empty(())
        raise ValueError(f"{file.name} is damaged: {error}") from error


def as_images(file: File, is_one_image: bool = False) -> np.ndarray | None:
    """The array as (count, height, width, channels), if it can be read so."""
    values = _mapped(file)
    if values.ndim == 3:
        values = values[None] if is_one_image or values.shape[-1] in _CHANNELS else values[..., None]
    if values.ndim != 4 or values.dtype.kind not in "buif":
        return None
    values = values if values.shape[-1] in _CHANNELS else values.transpose(0, 2, 3, 1)
    if values.shape[1] * values.shape[2] > MAX_PIXELS:
        raise ValueError(f"{file.name} is past the limit of {MAX_PIXELS:,} pixels")
    return values if values.shape[-1] in _CHANNELS else None


def stem_of(file: File) -> str:
    return posixpath.basename(file.name)[: -len(".npy")]


class Arrays(ImageSet):
    """`others` are the split's remaining arrays, among which are any labels."""

    def __init__(
        self,
        source: str,
        split: str | None,
        remarks: Sequence[str],
        files: Sequence[File],
        others: Sequence[File],
        places: Sequence[Place],
    ) -> None:
        super().__init__(source, split, remarks)
        self._files, self._others, self._places = files, others, places
        # Many files of three planes are colour pictures, and not sets of three grey ones.
        self._are_single = len(files) > 1 and all(_mapped(file).shape[:-2] == (3,) for file in files)
        self._latest: dict[int, Any] = {}
        self._starts = [0, *accumulate(len(self._images(number)) for number in range(len(files)))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}

    def _images(self, number: int) -> np.ndarray:
        """Only one file is mapped at a time, as there may be one for each image."""
        if number not in self._latest:
            self._latest = {number: as_images(self._files[number], self._are_single)}
        return self._latest[number]

    def _values(self, index: int) -> np.ndarray:
        number = bisect_right(self._starts, index) - 1
        return self._images(number)[index - self._starts[number]]

    def _unscaled(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((self.name(index), self._values(index)) for index in range(len(self)))

    def _open(self, index: int, content: bytes) -> Image.Image:
        shape = self._values(index).shape
        values: np.ndarray = np.frombuffer(content, np.uint8, math.prod(shape)).reshape(shape)
        return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)

    def content(self, index: int) -> bytes:
        values = self._values(index)
        values = values if values.dtype == np.uint8 else tones.to_8_bit(values, self.scale)
        return values.tobytes() + str(values.shape).encode()

    def labels(self, column: str) -> list[Label]:
        lists = {file: each for file in self._others if (each := _mapped(file)).ndim and each.shape[1:] in ((), (1,))}
        wanted = _USUAL_LABELS if column == "label" else re.compile(re.escape(column), re.IGNORECASE)
        files = [file for file in lists if wanted.search(stem_of(file))]
        if sum(len(lists[file]) for file in files) == len(self):
            return [label_of(value, file.name) for file in files for value in lists[file].ravel().tolist()]
        by_file = folder_labels({file.name: place[:-1] for file, place in zip(self._files, self._places, strict=True)})
        if lists or by_file is None:
            found = [stem_of(file) for file in lists]
            raise ValueError(f"{self.source} needs label_column to name an array of {len(self)} labels, among {found}")
        return [by_file[self._files[bisect_right(self._starts, index) - 1].name] for index in range(len(self))]
