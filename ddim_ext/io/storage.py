"""Output that survives a kill and a full disk."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ddim_ext import checks
from ddim_ext.runtime.processes import Processes

type Stored = tuple[dict[str, Tensor], dict[str, Any]]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden path to write, which becomes `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_image(path: Path, image: Any, **options: Any) -> None:
    with atomic(path) as partial:
        image.save(partial, format=path.suffix[1:], **options)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> None:
    metadata = {"format_version": str(checks.FORMAT_VERSION), "notes": json.dumps(notes or {})}
    with atomic(path) as partial:
        partial.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata))


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            checks.readable_format(path, (file.metadata() or {}).get("format_version"))
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); delete it and run again") from error


def read_tensors(path: Path) -> Stored:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}, json.loads(file.metadata()["notes"])  # noqa: SIM118


def write_pipeline(folder: Path, pipeline: Any) -> None:
    """`model_index.json` arrives last, so a folder that has it is whole."""
    with atomic(folder / "model_index.json") as partial, TemporaryDirectory(".partial", ".", folder) as staging:
        try:
            pipeline.save_pretrained(staging)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        for part in [each.name for each in Path(staging).iterdir() if each.is_dir()]:
            shutil.rmtree(folder / part, ignore_errors=True)
            Path(staging, part).replace(folder / part)
        Path(staging, "model_index.json").replace(partial)


def cached_tensors(path: Path, processes: Processes, compute: Callable[[], Stored]) -> Stored:
    """Read `path`, which all processes first compute together if it is missing."""
    if not processes.any(path.exists()):
        computed = compute()
        if processes.is_main:
            write_tensors(path, *computed)
        processes.wait()
    return read_tensors(path)
