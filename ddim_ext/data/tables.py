"""Images in a column of a `datasets` table."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ddim_ext.data import unpacking
from ddim_ext.data.images import ImageSet
from ddim_ext.data.listing import File
from ddim_ext.data.splits import by_column
from ddim_ext.models.classes import Label, label_of
from ddim_ext.options import DataOptions


def read_tables(source: str, paths: Sequence[Path]) -> Any:
    """Parquet or Arrow files as one data set."""
    import datasets

    try:
        parts = [datasets.Dataset.from_file(str(unpacking.arrow_file(path))) for path in paths]
        return datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise ValueError(f"the tables of {source} are damaged, or have different columns: {error}") from error


def holds_images(table: File) -> bool:
    return bool(_image_columns(read_tables(table.name, [Path(table.path)])))


def _image_columns(dataset: Any) -> list[str]:
    import datasets

    def is_image(feature: Any) -> bool:
        return isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature)

    features = dataset.features.items()
    raw = [name for name, feature in features if getattr(feature, "dtype", None) in ("binary", "large_binary")]
    return [name for name, feature in features if is_image(feature)] or raw


class Rows(ImageSet):
    def __init__(
        self, source: str, split: str | None, remarks: Sequence[str], dataset: Any, options: DataOptions
    ) -> None:
        self._rows: Sequence[int] = range(len(dataset))
        if split is None and "split" in dataset.column_names:
            split, self._rows = by_column(source, dataset.data.column("split").to_pylist(), options.split)
        super().__init__(source, split, remarks)
        column = options.image_column
        found = _image_columns(dataset)
        if column is None and len(found) == 1:
            column = found[0]
        if column not in found:
            problem = "needs image_column to choose a column" if column is None else f"has no image column {column!r}"
            raise ValueError(f"{source} {problem}; its image columns are {found}, of {dataset.column_names}")
        self._dataset, self._column = dataset, column
        self._archives: dict[str, Path] = {}

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def _cells(self) -> Any:
        return self._dataset.data.column(self._column)

    def __getstate__(self) -> dict[str, Any]:
        """A data set goes to a loader's worker as the names of its files, where a column would go as a copy."""
        return {key: value for key, value in vars(self).items() if key != "_cells"}

    def content(self, index: int) -> bytes:
        cell = self._cells[self._rows[index]].as_py() or {}
        if isinstance(cell, bytes):
            return cell
        if cell.get("bytes") or not cell.get("path"):
            return cell.get("bytes") or b""
        member, is_in_archive, archive = cell["path"].removeprefix("zip://").partition("::")
        if not is_in_archive:
            return _downloaded(member).read_bytes()
        if archive not in self._archives:
            self._archives[archive] = unpacking.extracted(_downloaded(archive))
        return (self._archives[archive] / member).read_bytes()

    def labels(self, column: str) -> list[Label]:
        features = self._dataset.features
        of_classes = [name for name, feature in features.items() if hasattr(feature, "names")]
        if column == "label" and column not in features and len(of_classes) == 1:
            column = of_classes[0]
        if column not in features:
            raise ValueError(f"{self.source} has no label column {column!r}; it has {self._dataset.column_names}")
        values, names = self._dataset.data.column(column).to_pylist(), getattr(features[column], "names", None)
        return [label_of(values[row], f"column {column!r} of {self.source}", names) for row in self._rows]


def _downloaded(path: str) -> Path:
    """`datasets` names the files of a Hub data set by their address, and keeps them in the Hub's cache."""
    if not path.startswith("hf://"):
        return Path(path)
    import datasets

    return Path(datasets.utils.file_utils.cached_path(path))
