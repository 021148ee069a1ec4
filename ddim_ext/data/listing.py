"""The files of a data set, in a fixed order. An archive counts as a folder."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ddim_ext.data import unpacking
from ddim_ext.data.images import PICTURE_SUFFIXES
from ddim_ext.models.checkpoints import SETTINGS_FILE, read_json

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_KINDS = {**dict.fromkeys(PICTURE_SUFFIXES, "picture"), ".parquet": "table", ".arrow": "table", ".npy": "array"}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
_LEFT_BY_MAP = re.compile(r"cache-\w+\.arrow")  # `datasets` writes these beside a saved data set
_COMPARED_MEMBERS = 16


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


def list_files(root: Path) -> tuple[list[File], list[str]]:
    """What `root` holds, and the folders of our own jobs that are left out. If samples are all it holds, they count."""
    real, walk = root.resolve(), _Walk(keeps_samples=False)
    if not root.is_dir():
        return walk.unpacked([File(_normal(root.name), str(real))], ()), []
    files = walk.files(real)
    if all(file.kind == "metadata" for file in files):
        files = (walk := _Walk(keeps_samples=True)).files(real)
    return files, walk.jobs


def without_aliases(files: Sequence[File]) -> list[File]:
    """Each file once, under its own name where a link gives it another."""
    if not any(file.is_linked for file in files):
        return list(files)
    own = {
        file.path: file
        for file in sorted(files, key=lambda file: (file.is_linked, file.name.count("/"), file.name), reverse=True)
    }
    kept = [file for file in files if own[file.path] == file or not file.is_linked]
    # Links to one file elsewhere all stay: a Hub snapshot holds equal images that way.
    targets = {
        file: path
        for file in kept
        if file.is_linked and (path := os.path.realpath(file.path)) != file.path and path in own
    }
    # A folder of nothing but links sorts files that lie elsewhere, so it is those links that stay.
    mixed = {file.folder for file in kept if file not in targets}
    aliases = {file.path if file.folder in mixed else target for file, target in targets.items()}
    return [file for file in kept if file.path not in aliases]


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/")  # some zips from Windows have backslashes


def _is_visible(name: str) -> bool:
    return not (name.startswith(".") or name in _SYSTEM_FOLDERS or _LEFT_BY_MAP.fullmatch(name))


class _Walk:
    def __init__(self, keeps_samples: bool) -> None:
        self._kept_jobs = ("sample", "edit") if keeps_samples else ()
        self.jobs: list[str] = []

    def files(self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[File]:
        return self.unpacked(list(self._within(folder, prefix, (folder,), False)), (*above, folder))

    def unpacked(self, files: list[File], above: tuple[Path, ...]) -> list[File]:
        archives = [file for file in files if file.kind == "archive"]
        found = [file for file in files if file.kind != "archive"] if archives else files
        loose = defaultdict(list)
        for file in found if archives else ():
            loose[posixpath.basename(file.name)].append(file.path)
        for archive in archives:
            if not (loose and _is_unpacked_among(Path(archive.path), loose)):
                folder = unpacking.extracted(Path(archive.path))
                inner = [] if folder in above else self.files(folder, f"{archive.name}/", above)  # it can hold itself
                found += [file._replace(is_linked=file.is_linked or archive.is_linked) for file in inner]
        return sorted(found)

    def _within(self, folder: Path, prefix: str, above: tuple[Path, ...], is_linked: bool) -> Iterator[File]:
        if _job_of(folder) not in (None, *self._kept_jobs):
            self.jobs.append(prefix.rstrip("/") or ".")
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                name, is_link = prefix + _normal(entry.name), entry.is_symlink()
                if not _is_visible(entry.name):
                    continue
                if not entry.is_dir():
                    if kind_of(name):
                        yield File(name, entry.path, is_linked or is_link)
                    continue
                inner = Path(entry.path).resolve() if is_link else Path(entry.path)
                leads_back = is_link and any(each.is_relative_to(inner) for each in above)
                # Folders that all link to one another would otherwise be walked in every order.
                is_second_detour = is_link and is_linked and inner.is_relative_to(above[0])
                if not leads_back and not is_second_detour:
                    yield from self._within(inner, f"{name}/", (*above, inner), is_linked or is_link)


def _is_unpacked_among(archive: Path, loose: Mapping[str, list[str]]) -> bool:
    """Whether most of its first files are there already, by name and content."""

    def is_wanted(name: str) -> bool:
        return kind_of(name) in _KINDS.values() and _is_visible(posixpath.basename(name))

    def begins_with(path: str, content: bytes) -> bool:
        with Path(path).open("rb") as file:
            return file.read(unpacking.BEGINNING_BYTES) == content

    members = list(islice(unpacking.beginnings(archive, is_wanted), _COMPARED_MEMBERS))
    there = sum(
        any(begins_with(path, content) for path in loose.get(posixpath.basename(_normal(name)), ()))
        for name, content in members
    )
    return 2 * there >= len(members)


def _job_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        saved = read_json(folder / SETTINGS_FILE)
        if "format_version" in saved and isinstance(saved.get("settings"), dict):
            return saved["settings"].get("job")
    return "model" if (folder / "model_index.json").exists() else None
