"""The table that names a folder's pictures and their labels, in the layout that `datasets` reads.

It is read here as text, because `datasets` would turn a class called NA into no class, and takes only commas.
"""

import csv
import io
import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ddim_ext.data.listing import File

type Row = dict[str, Any]


def column_key(name: str) -> str:
    """The same for `File Name`, `filename` and `file_name`."""
    return "".join(filter(str.isalnum, name.lower()))


def rows_by_picture(tables: Sequence[File], image_column: str | None, pictures: Sequence[File]) -> dict[str, list[Row]]:
    """The rows that name each picture. A table with no `file_name` column is not for us, and gives none."""
    keys = [column_key(f"{image_column} file_name"), *["filename"] * (image_column in (None, "image"))]
    found: dict[str, list[Row]] = {}

    @cache
    def by_own_name() -> dict[str, list[str]]:
        grouped = defaultdict(list)
        for file in pictures:
            grouped[posixpath.basename(file.name)].append(file.name)
        return grouped

    names = {file.name for file in pictures} if tables else set()
    for table in tables:
        rows = list(_rows(table))
        key = next((key for key in keys if any(key in row for row in rows)), None)
        for row in rows if key else ():
            if not (name := row.get(str(key))):
                raise ValueError(f"a row of {table.name} has no file_name: {str(row)[:80]}")
            name = unicodedata.normalize("NFC", str(name)).replace("\\", "/")
            path = posixpath.normpath(posixpath.join(table.folder, name))
            if path not in names and len(namesakes := by_own_name().get(name, [])) == 1:  # named without its folder
                path = namesakes[0]
            found.setdefault(path, []).append(row)
    return found


def _rows(table: File) -> Iterator[Row]:
    try:
        for row in _read(Path(table.path), posixpath.splitext(table.name)[1].lower()):
            cells = {column_key(key): each.strip() if isinstance(each, str) else each for key, each in row.items()}
            if any(each not in ("", None) for each in cells.values()):
                yield cells
    except UnicodeDecodeError as error:
        raise ValueError(f"{table.name} is not UTF-8 text; save it as that (CSV UTF-8, in a spreadsheet)") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"{table.name} needs one JSON object on each line, and has {error.doc[:60]!r}") from error
    except (AttributeError, ValueError, csv.Error) as error:
        raise ValueError(f"{table.name} is damaged: {error}") from error


def _read(path: Path, suffix: str) -> Iterator[Row]:
    if suffix == ".parquet":
        import pyarrow.parquet

        yield from pyarrow.parquet.read_table(path).to_pylist()
        return
    lines = io.StringIO(path.read_text("utf-8-sig")).readlines()
    if suffix == ".jsonl":
        yield from (json.loads(line) for line in lines if line.strip())
        return
    # A spreadsheet may put a title or a `sep=;` line above the header.
    start = next((number for number, line in enumerate(lines) if "filename" in column_key(line)), 0)
    delimiter = max(",;\t|", key="".join(lines[start : start + 1]).count)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = next(rows, [])
    for cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {start + rows.line_num} has more cells than the header")
        yield dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
