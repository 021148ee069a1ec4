"""The one reader of images: a file, a folder of images, a folder of Parquet files or a Hub data set."""

import glob
import hashlib
import io
import os
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ddim_ext.io import pixels

MAX_PIXELS = 8192 * 8192

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS} | {".heic", ".heif"}
_SPLIT_NAME = re.compile(r"(train|test|validation|valid|val)([-_]\d+)?")
_SHARD_NAME = re.compile(r"(\w+)-\d+-of-\d+.*")


class Survey(NamedTuple):
    digest: str
    """Identifies the content."""
    channels: int
    sizes: Counter[tuple[int, int]]
    """How many images have each width and height."""


class ImageSet(ABC):
    """Images in a fixed order, decoded on demand."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Where the image is, for messages."""

    def short_name(self, index: int) -> str:
        """Where the image is within its set, with no local path."""
        return f"row {index}"

    @abstractmethod
    def encoded(self, index: int) -> bytes: ...

    @abstractmethod
    def labels(self, column: str, classes: int | None = None) -> list[int]:
        """Each image's class, for a model with so many `classes`, or for a new one."""

    def open(self, index: int) -> Image.Image:
        """The image with its header read and checked, and its pixels not yet decoded."""
        too_large = ValueError(f"{self.name(index)} is past the limit of {MAX_PIXELS:,} pixels")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                image = Image.open(io.BytesIO(self.encoded(index)), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{self.name(index)} is damaged, or not an image in a format that Pillow reads") from error
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return image

    def pixels(self, index: int, channels: int = 3, size: tuple[int, int] | None = None) -> Tensor:
        image = self.open(index)
        try:
            return pixels.to_pixels(image, channels, size)
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{self.name(index)} is damaged: {error}") from error

    def batch(self, indices: Sequence[int], shape: Sequence[int]) -> Tensor:
        """A uint8 batch fitted to (channels, height, width)."""
        return torch.stack([self.pixels(index, shape[0], (shape[1], shape[2])) for index in indices])

    def survey(self, indices: Sequence[int] | None = None) -> Survey:
        """Read these images' headers, or all, so that an unreadable or oversized image is refused before a long job."""
        digest, sizes, is_grey = hashlib.sha256(), Counter[tuple[int, int]](), True
        for index in range(len(self)) if indices is None else indices:
            image: Any = self.open(index)
            digest.update(hashlib.sha256(image.fp.getvalue()).digest())
            sizes[image.size] += 1
            is_grey = is_grey and image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return Survey(digest.hexdigest()[:32], 1 if is_grey else 3, sizes)


class _Files(ImageSet):
    def __init__(self, root: Path, paths: list[Path]) -> None:
        self._root, self._paths = root, paths

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, index: int) -> str:
        return str(self._paths[index])

    def short_name(self, index: int) -> str:
        path = self._paths[index]
        return path.name if path == self._root else path.relative_to(self._root).as_posix()

    def encoded(self, index: int) -> bytes:
        return self._paths[index].read_bytes()

    def labels(self, column: str, classes: int | None = None) -> list[int]:
        if any(self._root in (path, path.parent) for path in self._paths):
            raise ValueError(f"class labels need each image of {self._root} in a folder named for its class")
        names = [path.parent.name for path in self._paths]
        if all(name.isdecimal() for name in names):
            return [int(name) for name in names]
        numbers = {name: number for number, name in enumerate(sorted(set(names)))}
        if classes not in (None, len(numbers)):
            raise ValueError(
                f"{self._root} has {len(numbers)} class folders and the model has {classes} classes, so names "
                "cannot be matched to them; name each folder by its class's number"
            )
        return [numbers[name] for name in names]


class _Rows(ImageSet):
    def __init__(self, source: str, dataset: Any, column: str | None) -> None:
        import datasets

        def holds_images(feature: Any) -> bool:
            return isinstance(feature, datasets.Image) or (
                isinstance(feature, dict) and set(feature) == {"bytes", "path"}
            )

        found = [name for name, feature in dataset.features.items() if holds_images(feature)]
        if column is None and len(found) == 1:
            column = found[0]
        if column not in found:
            problem = "needs image_column to choose a column" if column is None else f"has no image column {column!r}"
            raise ValueError(f"{source} {problem}; its image columns are {found}, of {dataset.column_names}")
        self._source, self._dataset = source, dataset
        self._images = dataset.data.column(column)

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return f"row {index} of {self._source}"

    def encoded(self, index: int) -> bytes:
        cell = self._images[index].as_py() or {}
        return cell.get("bytes") or Path(cell.get("path") or "").read_bytes()

    def labels(self, column: str, classes: int | None = None) -> list[int]:
        if column not in self._dataset.column_names:
            raise ValueError(f"{self._source} has no label column {column!r}; it has {self._dataset.column_names}")
        labels = self._dataset.data.column(column).to_pylist()
        if not all(isinstance(label, int) and label >= 0 for label in labels):
            raise ValueError(f"column {column!r} of {self._source} must hold whole numbers from 0 up")
        return labels


def open_images(source: str | Path, image_column: str | None = None, split: str | None = None) -> ImageSet:
    path = Path(source).expanduser()
    if not path.exists():
        images: ImageSet = _Rows(str(source), _hub_split(str(source), split), image_column)
    else:
        files = _visible_files(path) if path.is_dir() else [path]
        if tables := [file for file in files if file.suffix.lower() == ".parquet" and file.stem != "metadata"]:
            images = _Rows(str(source), _parquet_split(path, tables, split), image_column)
        else:
            files = [file for file in files if file.suffix.lower() in _SUFFIXES or file == path]
            # Only folders name the splits of loose images, and a folder that has none is its own.
            folders = {file: file.relative_to(path).parts[:-1] for file in files}
            splits = {
                name for names in folders.values() for name in names if name == split or _SPLIT_NAME.fullmatch(name)
            }
            if split and splits:
                _choose_split(path, sorted(splits), split)
                files = [file for file in files if split in folders[file]]
            images = _Files(path, files)
    if not len(images):
        raise ValueError(f"{path} holds no images")
    return images


def _visible_files(root: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        seen.add(Path(folder).resolve())
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".")
            and name not in ("__MACOSX", "@eaDir")
            and Path(folder, name).resolve() not in seen
        ]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    # macOS spells accents in another normal form, which would change the order.
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))


def _choose_split(source: object, available: Sequence[str], wanted: str | None) -> str:
    chosen = wanted or (available[0] if len(available) == 1 else "train")
    if chosen not in available:
        raise ValueError(f"{source} has no split {chosen!r}; choose one of {', '.join(available)} with split")
    return chosen


def _parquet_split(root: Path, tables: list[Path], split: str | None) -> Any:
    import datasets

    splits = [
        _SHARD_NAME.fullmatch(table.stem)
        or _SPLIT_NAME.fullmatch(table.stem)
        or _SPLIT_NAME.fullmatch(table.parent.name)
        for table in tables
    ]
    if any(splits):
        names = [match[1] if match else table.stem for match, table in zip(splits, tables, strict=True)]
        if split is None and not all(splits):
            raise ValueError(
                f"only some files of {root} name a split; choose one of {', '.join(sorted(set(names)))} with split"
            )
        chosen = _choose_split(root, sorted(set(names)), split)
        tables = [table for table, name in zip(tables, names, strict=True) if name == chosen]
    try:
        files = [glob.escape(str(table.absolute())) for table in tables]
        return datasets.Dataset.from_parquet(files)
    except (ValueError, datasets.exceptions.DatasetsError, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(f"the Parquet files of {root} are empty or damaged: {error.__cause__ or error}") from error


def _hub_split(name: str, split: str | None) -> Any:
    import datasets

    try:
        splits = datasets.load_dataset(name)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{name} is not a file or a folder, and did not load from the Hub: {error}") from error
    return splits[_choose_split(name, list(splits), split)]
