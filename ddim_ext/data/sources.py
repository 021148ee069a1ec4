"""From a path or a Hub id to the images of one split."""

import re
from collections.abc import Sequence
from pathlib import Path

from ddim_ext.data import arrays, hub, metadata, splits, tables
from ddim_ext.data.card import declared_splits
from ddim_ext.data.images import ImageSet
from ddim_ext.data.listing import File, list_files, without_aliases
from ddim_ext.data.pictures import Pictures
from ddim_ext.data.splits import ALL, Place
from ddim_ext.options import DataOptions

_SAVED_MARKS = ("dataset_dict.json", "state.json")


def open_images(source: str | Path, options: DataOptions | None = None) -> ImageSet:
    return open_each([source], options or DataOptions())[0]


def open_each(sources: Sequence[str | Path], options: DataOptions) -> list[ImageSet]:
    """Sets that share their options. One without splits is read whole, provided that another has the split."""
    opened = [_open(str(source), options) for source in sources]
    wanted = splits.usual_name(options.split or "train")
    own_names = [splits.usual_name(Path(source).stem) for source in sources]
    if wanted not in ("train", ALL, *own_names) and not any(images.split for images in opened):
        raise ValueError(f"{sources[-1]} has no split {options.split!r}, nor any other; leave split out")
    return opened


def _open(source: str, options: DataOptions) -> ImageSet:
    root = Path(source).expanduser()
    if not root.exists():
        split, dataset = hub.load_split(source, options.dataset_config_name, options.split)
        images: ImageSet = tables.Rows(source, split, (), dataset, options.image_column)
    elif any((root / name).is_file() for name in _SAVED_MARKS) and any(root.glob("**/*.arrow")):
        images = _saved_data_set(source, root, options)
    else:
        images = _Folder(source, root, options).images()
    if not len(images):
        raise ValueError(f"{source} holds no images")
    return images


def _saved_data_set(source: str, root: Path, options: DataOptions) -> ImageSet:
    import datasets

    try:
        saved, split = datasets.load_from_disk(str(root)), None
    except (KeyError, ValueError) as error:
        raise ValueError(f"the data set saved in {source} is damaged: {error}") from error
    if isinstance(saved, datasets.DatasetDict):
        split = ALL if options.split == ALL else splits.pick_split(source, saved, options.split)
        saved = datasets.concatenate_datasets(list(saved.values())) if split == ALL else saved[split]
    return tables.Rows(source, split, (), saved, options.image_column)


class _Folder:
    """Narrows a folder's files to those of one split and one kind."""

    def __init__(self, source: str, root: Path, options: DataOptions) -> None:
        self._source, self._options = source, options
        self._listed = self._files = list_files(root)
        self._is_one_file = root.is_file()
        self._split: str | None = None
        self._remarks: list[str] = []
        declared = declared_splits(root, self._files, options.dataset_config_name) or {}
        if None in declared or (declared and options.split == ALL):
            self._files = sorted({file for files in declared.values() for file in files})
        elif declared:
            self._split = splits.pick_split(source, [str(split) for split in declared], options.split)
            self._files = declared[self._split]

    def images(self) -> ImageSet:
        pictures, in_tables, in_arrays = (self._of_kind(kind) for kind in ("picture", "table", "array"))
        if in_tables and (not pictures or tables.holds_images(in_tables[0])):
            chosen, _ = self._of_the_split(in_tables)
            dataset = tables.read_tables(self._source, [Path(file.path) for file in chosen])
            return tables.Rows(self._source, self._split, self._remarks, dataset, self._options.image_column)
        if in_arrays and not pictures:
            return self._arrays(in_arrays)
        if not pictures:
            raise ValueError(f"{self._source} holds no images")
        return self._pictures(pictures)

    def _of_kind(self, kind: str) -> list[File]:
        unnamed = "picture" if self._is_one_file else None
        return [file for file in self._files if (file.kind or unnamed) == kind]

    def _of_the_split(self, files: list[File], by_folder: bool = False) -> tuple[list[File], dict[str, Place]]:
        """Also the names that could be a class's, by folder. A table's own name counts, and a picture's never does."""
        names = [file.folder if by_folder else file.name.rpartition(".")[0] for file in files]
        places = {name: splits.place_of(name) for name in set(names)}
        wanted = self._options.split if self._split is None else ALL
        split, kept = splits.choose_places(self._source, places.values(), wanted, may_be_classes=by_folder)
        self._split = self._split or split
        chosen = without_aliases([file for file, name in zip(files, names, strict=True) if places[name] in kept])
        if others := sum(places[name] not in kept for name in names):
            self._remarks.append(f"{others:,} file{'s' * (others != 1)} outside that split left out")
        return chosen, {name: kept[place] for name, place in places.items() if place in kept}

    def _pictures(self, pictures: list[File]) -> Pictures:
        described_by = [file for file in self._listed if file.kind == "metadata"]
        rows = metadata.rows_by_picture(described_by, self._options.image_column)
        if missing := rows.keys() - {file.name for file in self._listed}:
            raise ValueError(
                f"the metadata of {self._source} names {len(missing):,} pictures that are not there, "
                f"such as {min(missing)!r}"
            )
        chosen, places = self._of_the_split(pictures, by_folder=True)
        if listed := [file for file in chosen if file.name in rows]:
            if len(listed) < len(chosen):
                self._remarks.append(f"{len(chosen) - len(listed):,} that the metadata does not list left out")
            chosen = self._by_split_column(listed, rows)
        elif rows:  # they describe another split
            rows, described_by = {}, []
        places = {folder: places[folder] for folder in {file.folder for file in chosen}}
        return Pictures(self._source, self._split, self._remarks, chosen, places, rows, described_by)

    def _by_split_column(self, files: list[File], rows: dict[str, list[metadata.Row]]) -> list[File]:
        stated = [splits.usual_name(str(rows[file.name][0].get("split"))) for file in files]
        if self._split is not None or not {"train", "validation", "test"} & set(stated):
            return files
        self._split = splits.pick_split(self._source, set(stated), self._options.split)
        return [file for file, split in zip(files, stated, strict=True) if split == self._split]

    def _arrays(self, files: list[File]) -> arrays.Arrays:
        found = [file for file in files if arrays.as_images(file) is not None]
        if not found:
            raise ValueError(f"{self._source} holds no images: no array has the shape (count, height, width, ...)")
        others = sorted({*files} - {*found})
        found, _ = self._of_the_split(found)
        others = [file for file in others if self._split in (None, ALL) or splits.is_named(file.name, self._split)]
        column = self._options.image_column
        named = [file for file in found if column is None or column in arrays.stem_of(file)]
        # Numbered files are one set's shards. `np.savez` numbers its own arrays, and those are not.
        kinds = {re.sub(r"(?<!^arr_)\d+", "", arrays.stem_of(file)) for file in named}
        if len(kinds) != 1 and not (kinds and self._split == ALL):
            stems = sorted({arrays.stem_of(file) for file in found})[:8]
            raise ValueError(f"{self._source} needs image_column to choose among its arrays {stems}")
        return arrays.Arrays(self._source, self._split, self._remarks, named, others)
