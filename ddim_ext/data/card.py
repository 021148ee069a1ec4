"""The configs and splits that a data set's own card declares, as in a clone of one from the Hub."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from huggingface_hub import DatasetCard

from ddim_ext.data.listing import File


def declared_splits(root: Path, files: Sequence[File], config_name: str | None) -> dict[str | None, list[File]] | None:
    """Each split's files, under None if the config names no splits. Nothing, if there is no card with configs."""
    try:
        card = DatasetCard((root / "README.md").read_text("utf-8-sig"), ignore_metadata_errors=True).data
    except OSError, ValueError, yaml.YAMLError:
        return None
    if not card.get("configs"):
        return None
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from fsspec.utils import glob_translate

    card["configs"] = [{"config_name": "default"} | each for each in card["configs"]]
    configs = MetadataConfigs.from_dataset_card_data(card)
    chosen = config_name or configs.get_default_config_name()
    if chosen not in configs:
        raise ValueError(f"{root} needs a dataset_config_name among {', '.join(configs)}; got {config_name}")
    folder, patterns = configs[chosen].get("data_dir") or "", configs[chosen].get("data_files")

    def matching(patterns: Sequence[str]) -> list[File]:
        whole = [posixpath.normpath(posixpath.join(folder, pattern)) for pattern in patterns]
        archives = [f"{pattern}/**" for pattern in whole if not pattern.endswith("*")]
        expression = re.compile("|".join(map(glob_translate, whole + archives)))
        found = [file for file in files if expression.match(file.name)]
        if found and all(file.kind == "metadata" for file in found):  # which stands for its folder's pictures
            folders = tuple(file.folder and f"{file.folder}/" for file in found)
            return [file for file in files if file.name.startswith(folders)]
        return found

    if patterns is None:
        return {None: matching(["**"])}
    return {split: matching(each) for split, each in sanitize_patterns(patterns).items()}
