"""Files that hold many images, unpacked once into a cache that is keyed by their content."""

import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from huggingface_hub import cached_assets_path
from huggingface_hub.utils.sha import sha_fileobj
from PIL import Image, ImageSequence

from ddim_ext.data.images import opened

ARCHIVE_SUFFIX = re.compile(r"\.(zip|npz|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
BEGINNING_BYTES = 2**16
_DAMAGE = (EOFError, RuntimeError, SyntaxError, TypeError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_SUBFILE_TYPE, _THUMBNAIL = 254, 1  # a TIFF tag, and its bit for a smaller copy of another page


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{file} is damaged, or cannot be unpacked: {error}") from error


def _unpacked(file: Path, unpack: Callable[[Path], object]) -> Path:
    with file.open("rb") as content:
        kept = cached_assets_path("ddim-ext", "unpacked") / sha_fileobj(content).hex()[:32]
    if not kept.exists():
        with FileLock(kept.with_suffix(".lock")), TemporaryDirectory(".partial", ".", kept.parent) as staging:
            if not kept.exists():  # another process may have held the lock
                with _naming_damage(file):
                    unpack(Path(staging, "whole"))
                Path(staging, "whole").replace(kept)
    return kept


def extracted(archive: Path) -> Path:
    """The folder of an archive's files."""
    from datasets.utils.extract import Extractor

    kind = "zip" if _is_zip(archive) else "tar"
    return _unpacked(archive, lambda folder: Extractor.extract(archive, folder, kind))


def beginnings(archive: Path, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    """The name and the first bytes of each wanted file, with nothing extracted."""
    with _naming_damage(archive):
        if _is_zip(archive):
            with zipfile.ZipFile(archive) as zipped:
                for name in filter(is_wanted, zipped.namelist()):
                    with zipped.open(name) as member:
                        yield name, member.read(BEGINNING_BYTES)
        else:
            with tarfile.open(archive) as tarred:
                for each in tarred:
                    if each.isfile() and is_wanted(each.name) and (content := tarred.extractfile(each)):
                        yield each.name, content.read(BEGINNING_BYTES)


def _is_zip(archive: Path) -> bool:
    return archive.suffix.lower() in (".zip", ".npz") or zipfile.is_zipfile(archive)


def tiff_pages(file: Path) -> list[Path]:
    """A file for each page of a stack, because Pillow reaches a page only by walking through those before it."""

    def is_page(frame: Image.Image) -> bool:
        return not getattr(frame, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _THUMBNAIL

    def split(folder: Path) -> None:
        folder.mkdir()
        for number, page in enumerate(filter(is_page, ImageSequence.Iterator(stack))):
            page.load()  # which applies its orientation
            page.copy().save(folder / f"{number:07d}.tif", compression="raw")

    with opened(file, file) as stack:
        with _naming_damage(file):
            if stack.format != "TIFF" or sum(map(is_page, ImageSequence.Iterator(stack))) < 2:
                return [file]
        return sorted(_unpacked(file, split).iterdir())


def arrow_file(table: Path) -> Path:
    """A Parquet file's rows in a form that processes can map into memory and share."""
    import pyarrow
    import pyarrow.parquet

    def convert(path: Path) -> None:
        with pyarrow.parquet.ParquetFile(table) as rows, pyarrow.ipc.new_stream(path, rows.schema_arrow) as writer:
            for batch in rows.iter_batches(256):
                writer.write_batch(batch)

    return table if table.suffix.lower() == ".arrow" else _unpacked(table, convert)
