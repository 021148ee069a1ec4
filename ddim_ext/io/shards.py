"""A job's finished pieces, one small file each, so that a stopped job goes on from them."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_ASSETS_CACHE
from torch import Tensor

from ddim_ext.io.storage import open_tensors, read_tensors, write_tensors

logger = logging.getLogger(__name__)

type Rows = Iterable[tuple[Sequence[int], Tensor]]


def key_of(settings: Any, length: int = 32) -> str:
    """A file name that stands for these settings."""
    return hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()[:length]


class Shards:
    """A folder of tensors, each under a key. `name` is what the files call their tensor."""

    def __init__(self, folder: Path, name: str = "values") -> None:
        self._folder, self._name = folder, name

    def _path(self, key: object) -> Path:
        return self._folder / f"{key}.safetensors"

    def __contains__(self, key: object) -> bool:
        return self._path(key).exists()

    def write(self, key: object, values: Tensor, notes: Mapping[str, Any] | None = None) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_tensors(self._path(key), {self._name: values}, notes)

    def read(self, key: object, rows: int | slice = slice(None)) -> Tensor:
        with open_tensors(self._path(key)) as file:
            return file.get_slice(self._name)[rows]

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Parts(Shards):
    """A row for each of a job's indices, saved in the batches that they were made in."""

    def complete(self, indices: Sequence[int], make: Callable[[Sequence[int]], Rows]) -> Rows:
        """A row for each index, in batches: first those that were saved, then what `make` gives for the rest."""
        missing = set(indices)
        for saved, values in self._saved():
            if rows := [row for row, index in enumerate(saved) if index in missing]:
                missing.difference_update(saved)
                yield [saved[row] for row in rows], values[rows]
        for made, values in make([index for index in indices if index in missing]):
            self._save(made, values)
            yield made, values

    def _saved(self) -> Iterator[tuple[list[int], Tensor]]:
        for path in sorted(self._folder.glob("[0-9]*.safetensors"), key=lambda path: int(path.stem)):
            tensors, notes = read_tensors(path)
            yield notes["indices"], tensors[self._name]

    def _save(self, indices: Sequence[int], values: Tensor) -> None:
        self.write(indices[0], values, {"indices": list(indices)})


class CachedParts(Parts):
    """For a job that has no folder. It needs no disk, so it goes on where the cache fails or a twin job clears it."""

    def __init__(self, settings: Any) -> None:
        super().__init__(Path(HF_ASSETS_CACHE, "ddim-ext", "unfinished", key_of(settings)))
        self._warned = False

    def __enter__(self) -> CachedParts:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self.remove()

    def _saved(self) -> Iterator[tuple[list[int], Tensor]]:
        try:
            yield from super()._saved()
        except (OSError, ValueError) as error:
            logger.warning("Measuring again what could not be read: %s", error)

    def _save(self, indices: Sequence[int], values: Tensor) -> None:
        try:
            super()._save(indices, values)
        except OSError as error:
            if not self._warned:
                logger.warning("Progress is not being saved: %s", error)
            self._warned = True
