"""A split of a data set on the Hub, with no other split downloaded."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from ddim_ext.data.splits import ALL, pick_split
from ddim_ext.data.tables import read_tables
from ddim_ext.io.shards import key_of
from ddim_ext.io.storage import write_text


def load_split(name: str, config_name: str | None, wanted: str | None) -> tuple[str, Any]:
    """The split's name and its rows."""
    import datasets

    # Offline, `datasets` finds only what it downloaded whole, so the files of a lone split are noted here.
    note = cached_assets_path("ddim-ext", "splits") / f"{key_of([name, config_name, wanted])}.json"
    try:
        builder = datasets.load_dataset_builder(name, config_name)
    except (OSError, RuntimeError, ValueError) as error:
        if not note.exists():
            raise _refusal(name, error) from error
        split, *files = json.loads(note.read_bytes())
        return split, read_tables(name, [Path(file) for file in files])

    files = builder.config.data_files or {}
    split = wanted if wanted == ALL else pick_split(name, [str(each) for each in files or builder.info.splits], wanted)
    is_whole = len(files) < 2 or split == ALL or Path(builder.cache_dir).exists()
    alone: dict[str, Any] = {} if is_whole else {"data_files": {split: files[split]}, "verification_mode": "no_checks"}
    try:
        dataset = datasets.load_dataset(name, builder.config.name, split=split, **alone)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise OSError(f"{name} did not load from the Hub: {error.__cause__ or error}") from error
    write_text(note, json.dumps([split, *(each["filename"] for each in dataset.cache_files)]))
    return split, dataset


def _refusal(name: str, error: Exception) -> Exception:
    if "scripts are no longer supported" in str(error):
        return ValueError(f"{name} is loaded by a script, and no code from the Hub is run; use a Parquet copy of it")
    if "config" in str(error).lower() and isinstance(error, ValueError):
        return ValueError(f"{name} needs a dataset_config_name: {str(error).split('Example of usage')[0]}")
    return FileNotFoundError(f"{name} is not a file or a folder, and did not load from the Hub: {error}")
