"""A job's folder: locked while it runs, and gone on with only under the settings that began it."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ddim_ext import checks
from ddim_ext.io.shards import key_of
from ddim_ext.io.storage import write_text
from ddim_ext.models.checkpoints import SETTINGS_FILE, read_json
from ddim_ext.runtime.processes import Processes

_NEW_IN_VERSION_2 = ("network_config", "schedule", "labels", "teacher_clips")


@contextmanager
def run_folder(
    path: str | Path, processes: Processes, settings: Mapping[str, Any], notes: Mapping[str, Any] | None = None
) -> Iterator[Path]:
    """Hold a folder that is empty, or that a run with these `settings` began. `notes` are saved but not compared."""
    folder, settings = Path(path).expanduser(), as_recorded(settings)
    with ExitStack() as stack:
        if processes.is_main:
            _check_claim(folder, settings)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout:
                raise ValueError(
                    f"another job is writing to {folder}; wait for it, or choose another output_dir"
                ) from None
            except OSError as error:
                raise OSError(f"cannot write to {folder}: {error.strerror}") from error
            _check_claim(folder, settings)  # again, now that no one else can change it
            for leftover in list(folder.rglob(".*.partial")):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            content = {"format_version": checks.SETTINGS_FORMAT_VERSION, **(notes or {}), "settings": settings}
            write_text(folder / SETTINGS_FILE, json.dumps(content, indent=2, default=str) + "\n")
        processes.wait()
        yield folder


def begun_with(path: str | Path) -> dict[str, Any] | None:
    """The settings of the run in this folder, if there is one, for a default that a resumed run must keep."""
    folder = Path(path).expanduser()
    saved = read_json(folder / SETTINGS_FILE).get("settings") if (folder / SETTINGS_FILE).is_file() else None
    return saved if isinstance(saved, dict) and _holds_work(folder) else None


def _holds_work(folder: Path) -> bool:
    return any(entry.name != SETTINGS_FILE for entry in folder.glob("[!.]*"))


def as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In JSON's own types, and with a calibration identified in place of its copy."""
    recorded = json.loads(json.dumps(settings, default=str))
    options = recorded.get("scheduler_options")
    if isinstance(options, dict) and isinstance(options.get("calibrations"), dict):
        options["calibrations"] = key_of(json.dumps(options["calibrations"], sort_keys=True))
    return recorded


def _check_claim(folder: Path, settings: Mapping[str, Any]) -> None:
    holds_work = _holds_work(folder)
    if not (folder / SETTINGS_FILE).is_file():
        if holds_work:
            raise ValueError(f"{folder} holds files that are not from this job; choose an empty output_dir")
        return
    content = read_json(folder / SETTINGS_FILE)
    if not isinstance(saved := content.get("settings"), dict):
        raise ValueError(f"{folder} holds a {SETTINGS_FILE} that is not from this job; choose an empty output_dir")
    checks.readable_format(folder / SETTINGS_FILE, content.get("format_version"), checks.SETTINGS_FORMAT_VERSION)
    if int(content["format_version"]) == 1:
        saved = _from_version_1(saved, settings)
    # A training run may be made longer, and one that has once finished may be given any length that it has not passed.
    lengths = saved.get("updates"), settings.get("updates")
    if {*map(type, lengths)} == {int} and (settings["updates"] > saved["updates"] or (folder / "report.json").exists()):
        saved["updates"] = settings["updates"]
    difference = next(_differences(saved, settings), None)
    if difference and holds_work:
        raise ValueError(
            f"{folder} holds a run with other settings ({difference}); start a new folder with another output_dir"
        )


def _from_version_1(saved: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """What that version did not record is taken to be unchanged."""
    if saved.get("job") == "distill":  # which listed the schedule's keys among its own
        saved["schedule"] = {key: saved.pop(key) for key in wanted.get("schedule", ()) if key in saved}
    return {key: wanted[key] for key in _NEW_IN_VERSION_2 if key in wanted} | as_recorded(saved)


def _differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key in {**wanted, **saved}:
        there, here = saved.get(key), wanted.get(key)
        if isinstance(there, dict) and isinstance(here, dict):
            yield from _differences(there, here)
        elif there != here:
            shown = ["not set" if each is None else str(each)[:40] for each in (there, here)]
            yield f"{key} is {shown[0]} there and {shown[1]} here"
