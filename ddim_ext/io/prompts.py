"""A job's prompts, which take turns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from ddim_ext.io.shards import key_of
from ddim_ext.options import PromptOptions


class Prompts:
    """Columns that a pipeline takes as keywords: lists of text, or tensors of embeddings with a row for each prompt."""

    def __init__(self, options: PromptOptions) -> None:
        if options.prompt is not None and options.prompts_file is not None:
            raise ValueError("give prompt or prompts_file, not both")
        self.columns: dict[str, Any] = {} if options.prompt is None else {"prompt": [options.prompt]}
        if options.prompts_file is not None:
            self.columns = _read(Path(options.prompts_file).expanduser())
        if options.negative_prompt is not None:
            self.columns["negative_prompt"] = [options.negative_prompt]

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def at(self, indices: Sequence[int]) -> dict[str, Any]:
        return {
            name: [column[index % len(column)] for index in indices]
            if isinstance(column, list)
            else column[[index % len(column) for index in indices]]
            for name, column in self.columns.items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        """One prompt as it is, and more by a digest."""
        return {
            name: column[0]
            if isinstance(column, list) and len(column) == 1
            else key_of(column if isinstance(column, list) else save({name: column}).hex())
            for name, column in self.columns.items()
        }


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            columns: dict[str, Any] = load_file(path)
        else:
            columns = {"prompt": [line.strip() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]}
    except (SafetensorError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} must be UTF-8 text, or a .safetensors file of embeddings: {error}") from error
    lengths = {len(each) if getattr(each, "ndim", 1) else 0 for each in columns.values()}
    if not lengths or 0 in lengths or len(lengths - {1}) > 1:
        raise ValueError(f"{path} must hold one or more prompts, and as many rows in each of its tensors")
    return columns
