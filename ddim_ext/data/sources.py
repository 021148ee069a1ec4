"""From a path or a Hub id to the images of one split."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ddim_ext.data import arrays, hub, metadata, splits, tables
from ddim_ext.data.card import declared_splits
from ddim_ext.data.images import ImageSet
from ddim_ext.data.listing import File, list_files, without_aliases
from ddim_ext.data.pictures import Pictures
from ddim_ext.data.splits import ALL, Place
from ddim_ext.models.classes import listed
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
    if (config := options.dataset_config_name) and not any(
        _has_configs(Path(each).expanduser(), config) for each in sources
    ):
        raise ValueError(f"{sources[-1]} has no config {config!r}, nor any other; leave dataset_config_name out")
    return opened


def _has_configs(root: Path, name: str) -> bool:
    return (
        not root.exists() or (root / name).is_dir() or name == "default" or declared_splits(root, [], name) is not None
    )


def _open(source: str, options: DataOptions) -> ImageSet:
    root = Path(source).expanduser()
    if not root.exists():
        split, dataset = hub.load_split(source, options.dataset_config_name, options.split)
        images: ImageSet = tables.Rows(source, split, (), dataset, options)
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
    return tables.Rows(source, split, (), saved, options)


class _Folder:
    """Narrows a folder's files to those of one split and one kind."""

    def __init__(self, source: str, root: Path, options: DataOptions) -> None:
        self._source, self._options = source, options
        self._listed, jobs = list_files(root)
        self._files, self._is_one_file = self._listed, root.is_file()
        self._split: str | None = None
        self._remarks = [f"the output of our own jobs left out: {listed(jobs)}"] if jobs else []
        config, declared = (
            options.dataset_config_name,
            declared_splits(root, self._files, options.dataset_config_name) or {},
        )
        if None in declared or (declared and options.split == ALL):
            self._files = sorted({file for files in declared.values() for file in files})
        elif declared:
            self._split = splits.pick_split(source, [str(split) for split in declared], options.split)
            self._files = declared[self._split]
        elif config and (root / config).is_dir():
            self._files = [file for file in self._files if file.name.startswith(f"{config}/")]

    def images(self) -> ImageSet:
        """Pictures beside a table of images, or beside larger arrays, are previews."""
        pictures, in_tables, in_arrays = (self._of_kind(kind) for kind in ("picture", "table", "array"))
        in_tables = list(filter(tables.holds_images, in_tables)) or ([] if pictures or in_arrays else in_tables)
        stacks = {file: len(found) for file in in_arrays if (found := arrays.as_images(file)) is not None}
        if pictures and not in_tables and max(stacks.values(), default=0) <= len(pictures):
            return self._pictures(pictures)
        if pictures:
            self._remarks.append(f"{len(pictures):,} loose picture{'s' * (len(pictures) != 1)} left out")
        if in_tables:
            chosen, _ = self._of_the_split(in_tables)
            dataset = tables.read_tables(self._source, [Path(file.path) for file in chosen])
            return tables.Rows(self._source, self._split, self._remarks, dataset, self._options)
        if not stacks:
            shape = ": no array has the shape (count, height, width, ...)" * bool(in_arrays)
            raise ValueError(f"{self._source} holds no images{shape}")
        return self._arrays(list(stacks), [file for file in in_arrays if file not in stacks])

    def _of_kind(self, kind: str) -> list[File]:
        unnamed = "picture" if self._is_one_file else None
        return [file for file in self._files if (file.kind or unnamed) == kind]

    def _of_the_split(self, files: list[File], by_folder: bool = False) -> tuple[list[File], dict[str, Place]]:
        """Also the names that could be a class's, by folder. A table's own name counts, and a picture's never does."""
        names = [file.folder if by_folder else file.name.rpartition(".")[0] for file in files]
        places = {name: splits.place_of(name) for name in set(names)}
        wanted = self._options.split if self._split is None else ALL
        counts = Counter(places[name] for name in names)
        split, kept = splits.choose_places(self._source, counts, wanted, may_be_classes=by_folder)
        self._split = self._split or split
        chosen = without_aliases([file for file, name in zip(files, names, strict=True) if places[name] in kept])
        if others := sum(places[name] not in kept for name in names):
            self._remarks.append(f"{others:,} file{'s' * (others != 1)} outside that split left out")
        return chosen, {name: kept[place] for name, place in places.items() if place in kept}

    def _pictures(self, pictures: list[File]) -> Pictures:
        described_by = [file for file in self._listed if file.kind == "metadata"]
        rows = metadata.rows_by_picture(described_by, self._options.image_column, self._listed)
        chosen, places = self._of_the_split(pictures, by_folder=True)
        elsewhere = {file.folder for file in self._listed if file.kind == "picture"} - places.keys()
        if missing := [
            name
            for name in rows.keys() - {file.name for file in self._listed}
            if posixpath.dirname(name) not in elsewhere
        ]:
            raise ValueError(
                f"the metadata of {self._source} names pictures that are not there: {min(missing)!r}"
                + f" and {len(missing) - 1:,} more" * (len(missing) > 1)
            )
        if described := [file for file in chosen if file.name in rows]:
            if len(described) < len(chosen):
                self._remarks.append(f"{len(chosen) - len(described):,} that the metadata does not list left out")
            chosen = described
            if self._split is None:
                stated = [rows[file.name][0].get("split") for file in chosen]
                self._split, kept = splits.by_column(self._source, stated, self._options.split)
                chosen = [chosen[row] for row in kept]
        elif described_by and not rows:
            self._remarks.append(f"{described_by[0].name} is not used, as it has no rows under a file_name column")
        places = {folder: places[folder] for folder in {file.folder for file in chosen}}
        return Pictures(self._source, self._split, self._remarks, chosen, places, rows)

    def _arrays(self, stacks: list[File], others: list[File]) -> arrays.Arrays:
        found, places = self._of_the_split(stacks)
        others = [file for file in others if self._split in (None, ALL) or splits.is_named(file.name, self._split)]
        column = self._options.image_column
        named = [file for file in found if column is None or column in arrays.stem_of(file)]
        # Numbered files are one set's shards. `np.savez` numbers its own arrays, and those are not.
        kinds = {re.sub(r"(?<!^arr_)\d+", "", splits.without_split(arrays.stem_of(file))) for file in named}
        if len(kinds) != 1:
            stems = sorted({arrays.stem_of(file) for file in found})[:8]
            raise ValueError(f"{self._source} needs image_column to choose among its arrays {stems}")
        own_places = [places[file.name.rpartition(".")[0]] for file in named]
        return arrays.Arrays(self._source, self._split, self._remarks, named, others, own_places)
