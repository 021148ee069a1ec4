"""Pictures that are files, with classes from their folders' names or from a metadata table."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ddim_ext.data import unpacking
from ddim_ext.data.folder_labels import folder_labels
from ddim_ext.data.images import ImageSet
from ddim_ext.data.listing import File
from ddim_ext.data.metadata import Row, column_key
from ddim_ext.data.splits import Place
from ddim_ext.models.classes import Label, label_of

_USUAL_COLUMNS = ("label", "labels", "class", "category")


class Pictures(ImageSet):
    """`places` has the names of each folder that could be a class's, and `rows` each picture's metadata."""

    def __init__(
        self,
        source: str,
        split: str | None,
        remarks: Sequence[str],
        files: Sequence[File],
        places: Mapping[str, Place],
        rows: Mapping[str, list[Row]],
    ) -> None:
        super().__init__(source, split, remarks)
        self._places, self._rows = places, rows
        self._files: list[File] = []
        self._pages: dict[int, int] = {}
        for file in files:
            is_tiff = file.name.lower().endswith((".tif", ".tiff"))
            if is_tiff and len(pages := unpacking.tiff_pages(Path(file.path))) > 1:
                self._pages |= {len(self._files) + number: number + 1 for number in range(len(pages))}
                self._files += [file._replace(path=str(page)) for page in pages]
            else:
                self._files.append(file)

    def __len__(self) -> int:
        return len(self._files)

    def name(self, index: int) -> str:
        name = self.short_name(index)
        return name if self.source.endswith(self._files[index].name) else f"{self.source.rstrip('/')}/{name}"

    def short_name(self, index: int) -> str:
        return self._files[index].name + (f", page {self._pages[index]}" if index in self._pages else "")

    def content(self, index: int) -> bytes:
        with open(self._files[index].path, "rb") as file:  # noqa: PTH123, which takes longer than a small file's read
            return file.read()

    def labels(self, column: str) -> list[Label]:
        columns = {key for file in self._files for row in self._rows.get(file.name, ()) for key in row}
        for name in _USUAL_COLUMNS if column == "label" else [column]:
            if column_key(name) in columns:
                return [self._listed_label(file, name) for file in self._files]
        if Path(self._files[0].path).with_suffix(".cls").exists():  # as WebDataset has them
            return [label_of(Path(file.path).with_suffix(".cls").read_text("utf-8"), file.name) for file in self._files]
        by_folder = folder_labels(self._places)
        if columns and (by_folder is None or column != "label"):
            raise ValueError(f"the metadata of {self.source} has no label column {column!r}; it has {sorted(columns)}")
        if by_folder is None:
            raise ValueError(
                f"class labels need each image of {self.source} in a folder named for its class, "
                "or listed in a metadata.csv under a file_name column"
            )
        return [by_folder[file.folder] for file in self._files]

    def label_source(self, column: str) -> str | None:
        parents = {folder: label_of(folder.rpartition("/")[2] or "/", folder) for folder in self._places}
        if all(label == parents[file.folder] for label, file in zip(self.labels(column), self._files, strict=True)):
            return None
        return "metadata" if self._rows else "other than folders"

    def _listed_label(self, file: File, column: str) -> Label:
        where = f"column {column!r} for {file.name} in the metadata of {self.source}"
        labels = {label_of(row.get(column_key(column)), where) for row in self._rows[file.name]}
        if len(labels) > 1:
            raise ValueError(f"{where} has several classes")
        return labels.pop()
