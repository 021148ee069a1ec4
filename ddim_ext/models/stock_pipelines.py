"""Loads a stock pipeline of any kind. Every class in it is diffusers', transformers' or ours."""

import pkgutil
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import safe_open

from ddim_ext.models.checkpoints import Checkpoint, read_json

_STORED_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


def load_stock_pipeline(checkpoint: Checkpoint, device: torch.device, is_exact: bool) -> Any:
    """In float32, unless its network is stored in half precision and a GPU is to run it."""
    name, kind = checkpoint.name, checkpoint.components.get("_class_name")
    stock = getattr(diffusers, kind, None) if isinstance(kind, str) and kind.endswith("Pipeline") else None
    if stock is None:
        raise ValueError(f"{name} needs a pipeline of its own ({kind}), and no code from a repository is run")
    parts = {key: each for key, each in checkpoint.components.items() if isinstance(each, list) and key[0] != "_"}
    libraries = {"diffusers", "transformers", "ddim_ext", None}
    libraries |= {module.name for module in pkgutil.iter_modules(diffusers.pipelines.__path__)}
    if foreign := [key for key, each in parts.items() if len(each) != 2 or each[0] not in tuple(libraries)]:
        raise ValueError(f"the {foreign[0]} of {name} needs code of its own, and no code from a repository is run")

    folder = checkpoint.folder if checkpoint.is_local else Path(stock.download(name, trust_remote_code=False))
    for key, (library, _) in parts.items():
        if (folder / key / f"{library}.py").exists():
            raise ValueError(f"the {key} of {name} needs code of its own, and no code from a repository is run")
        if (config := folder / key / "config.json").is_file() and read_json(config).get("quantization_config"):
            raise ValueError(f"{name} is quantized; load it with diffusers, and assign a ddim-ext scheduler")
    dtype = torch.float32 if is_exact or device.type == "cpu" else _stored_dtype(folder)
    absent = {key: None for key, (library, _) in parts.items() if library is None}
    return stock.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **absent).to(device)


def _stored_dtype(folder: Path) -> torch.dtype:
    files = [path for name in ("unet", "transformer") for path in sorted((folder / name).glob("*.safetensors"))]
    if not files:
        return torch.float32
    with safe_open(min(files, key=lambda path: len(path.suffixes)), "pt") as file:  # the plain file, and no variant
        stored = [file.get_slice(key).get_dtype() for key in file.keys()]  # noqa: SIM118
    return _STORED_HALVES.get(max(set(stored), key=stored.count), torch.float32)
