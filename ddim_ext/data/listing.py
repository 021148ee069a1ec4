"""The files of a data set, in a fixed order. An archive counts as a folder."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddim_ext.data import unpacking
from ddim_ext.data.images import PICTURE_SUFFIXES
from ddim_ext.models.checkpoints import SETTINGS_FILE, read_json

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_KINDS = {**dict.fromkeys(PICTURE_SUFFIXES, "picture"), ".parquet": "table", ".arrow": "table", ".npy": "array"}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


class File(NamedTuple):
    name: str
    """Its place in the data set, in one Unicode normal form, since macOS spells accents in another."""
    path: str
    """Where it is on disk, with no link among its folders."""
    is_linked: bool = False
    """Whether a symbolic link led to it."""

    @property
    def kind(self) -> str | None:
        return kind_of(self.name)

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]


def kind_of(name: str) -> str | None:
    name = posixpath.basename(name).lower()
    if name in METADATA_FILES:
        return "metadata"
    return _KINDS.get(name[name.rfind(".") :]) or ("archive" if unpacking.ARCHIVE_SUFFIX.search(name) else None)


def list_files(root: Path) -> list[File]:
    """What `root` holds, apart from what our own jobs wrote there. If samples are all it holds, they are its data."""
    real = root.resolve()
    if not root.is_dir():
        return sorted(_file(File(_normal(root.name), str(real)), (), keeps_samples=True))
    files = sorted(_walk(real, "", (real,), False, keeps_samples=False))
    has_data = any(file.kind != "metadata" for file in files)
    return files if has_data else sorted(_walk(real, "", (real,), False, keeps_samples=True))


def without_aliases(files: Sequence[File]) -> list[File]:
    """Each file once, under its own name where a link gives it another."""
    if not any(file.is_linked for file in files):
        return list(files)
    own = {file.path: file for file in sorted(files, key=lambda file: (file.is_linked, file.name), reverse=True)}
    # Links to one file elsewhere all stay: a Hub snapshot holds equal images that way.
    aliases = {path for path in own if Path(path).is_symlink() and os.path.realpath(path) in own}
    return [file for file in files if (own[file.path] == file or not file.is_linked) and file.path not in aliases]


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], is_linked: bool, keeps_samples: bool) -> Iterator[File]:
    job = _job_of(folder)
    if job is not None and not (keeps_samples and job == "sample"):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name, is_link = prefix + _normal(entry.name), entry.is_symlink()
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if not entry.is_dir():
                if kind_of(name):
                    yield from _file(File(name, entry.path, is_linked or is_link), above, keeps_samples)
                continue
            inner = Path(entry.path).resolve() if is_link else Path(entry.path)
            leads_back = is_link and any(each.is_relative_to(inner) for each in above)
            # Folders that all link to one another would otherwise be walked in every order.
            is_second_detour = is_link and is_linked and inner.is_relative_to(above[0])
            if not leads_back and not is_second_detour:
                yield from _walk(inner, f"{name}/", (*above, inner), is_linked or is_link, keeps_samples)


def _file(file: File, above: tuple[Path, ...], keeps_samples: bool) -> Iterator[File]:
    if file.kind != "archive":
        yield file
    elif not (above and _is_unpacked_beside(Path(file.path))):
        folder = unpacking.extracted(Path(file.path))
        if folder not in above:  # an archive can hold itself
            yield from _walk(folder, f"{file.name}/", (*above, folder), file.is_linked, keeps_samples)


def _is_unpacked_beside(archive: Path) -> bool:
    for name, size in unpacking.members(archive):
        if kind_of(name) in _KINDS.values() and not posixpath.basename(name).startswith("."):
            places = archive.parent, archive.with_name(unpacking.ARCHIVE_SUFFIX.sub("", archive.name))
            return any((place / name).is_file() and (place / name).stat().st_size == size for place in places)
    return False


def _job_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        saved = read_json(folder / SETTINGS_FILE)
        if "format_version" in saved and isinstance(saved.get("settings"), dict):
            return saved["settings"].get("job")
    return "model" if (folder / "model_index.json").exists() else None
