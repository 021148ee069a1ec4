"""Reads `UNet2DModel` checkpoints, flat or nested, from a folder or the Hub. Nothing in one is run as code."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, UNet2DModel, VQModel
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm

from ddim_ext import checks

SCHEDULER_FILE = "scheduler_config.json"
SETTINGS_FILE = "settings.json"
# Stock schedulers keep a key that starts with an underscore through swaps and saves, and ignore it.
RECORD = "_ddim_ext"
IS_LATENT = "_is_latent"  # in a scheduler config that was read from a checkpoint with an autoencoder
SUPERSEDES = "_supersedes"  # in `model_index.json`: the scheduler file that lay in the folder before it
HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# What a bad value in a model's config turns into, since diffusers checks few of them.
_CONFIG_FAULTS = (ArithmeticError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError)
# The ranges of those that shape no weight, and so would not fail until the first call.
_LATE_OPTIONS = {
    **dict.fromkeys(("attention_head_dim", "attn_norm_num_groups", "norm_num_groups"), (1, math.inf)),
    **dict.fromkeys(("freq_shift", "mid_block_scale_factor", "norm_eps"), (0, math.inf)),
    "downsample_padding": (0, 1),
}
_SPARE_WEIGHTS = {"time_proj.W"}  # diffusers' NCSN++ converter wrote this copy of `time_proj.weight`
_AUTOENCODERS = {each.__name__: each for each in (AutoencoderKL, VQModel)}
_MAY_BE_NULL = ("attention_head_dim", "attn_norm_num_groups", "norm_num_groups")
CONFIG_FILES = [
    "model_index.json",
    "config.json",
    "scheduler_config.json",
    "unet/config.json",
    "vqvae/config.json",
    "vae/config.json",
    "scheduler/*.json",
    "README.md",
]


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold one JSON object")
    return content


def digest_of(path: Path) -> str:
    return hashlib.sha256(json.dumps(read_json(path), sort_keys=True).encode()).hexdigest()[:16]


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """Whether `name` may be published, as a local path may not."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name))) and not Path(name).exists()


class Checkpoint:
    """A checkpoint's configs. The weights are fetched only when `load_unet` asks for them."""

    def __init__(self, model: str | os.PathLike[str], **hub_options: Any) -> None:
        self.name, self._hub_options = str(model), hub_options
        self.folder = Path(model).expanduser().absolute()
        self.is_local = self.folder.exists()
        if not self.is_local:
            self.folder = self._download_configs()

    def _download_configs(self) -> Path:
        try:
            return Path(
                snapshot_download(self.name, allow_patterns=CONFIG_FILES, tqdm_class=_Silent, **self._hub_options)
            )
        except GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated; accept its terms on its page of the Hub, and run `hf auth login`"
            ) from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hub; for a private one, run `hf auth login`"
            ) from error
        except IncompleteSnapshotError as error:  # offline, with a copy that stock diffusers fetched
            return Path(error.snapshot_path)
        except LocalEntryNotFoundError as error:
            raise ConnectionError(
                f"{self.name} is neither a folder nor a cached model, and the Hub did not provide it: "
                f"{error.__cause__ or 'offline mode is on'}"
            ) from error

    def _find(self, subfolder: str, name: str) -> Path:
        for path in (self.folder / subfolder / name, self.folder / name):
            if path.is_file():
                return path
        raise FileNotFoundError(f"{self.name} is not a diffusers checkpoint: it has no {subfolder}/{name} or {name}")

    @property
    def has_weights(self) -> bool:
        return any((self.folder / name).is_file() for name in ("unet/config.json", "config.json", "model_index.json"))

    @cached_property
    def components(self) -> dict[str, Any]:
        """What `model_index.json` lists."""
        return read_json(index) if (index := self.folder / "model_index.json").is_file() else {}

    @property
    def _autoencoder(self) -> str | None:
        return next((name for name in ("vqvae", "vae") if name in self.components), None)

    @property
    def is_latent(self) -> bool:
        return self._autoencoder is not None

    @property
    def is_other_pipeline(self) -> bool:
        """Whether it is a stock pipeline around another network than a `UNet2DModel`."""
        named = self.components.get("unet") or self.components.get("transformer")
        return isinstance(named, list) and named[:1] == ["diffusers"] and named[-1] != "UNet2DModel"

    def model_config(self) -> dict[str, Any]:
        """The scheduler config that was saved with the weights, or the only one."""
        return self._saved_config(self._find("scheduler", SCHEDULER_FILE))

    def scheduler_config(self) -> dict[str, Any]:
        """The one to sample with: one of ours that was saved into a pipeline's folder after it, or else its own."""
        added = self.folder / SCHEDULER_FILE
        is_added = (
            added.is_file() and RECORD in read_json(added) and self.components.get(SUPERSEDES) != digest_of(added)
        )
        return self._saved_config(added) if is_added else self.model_config()

    def _saved_config(self, path: Path) -> dict[str, Any]:
        # A saved config is never a hand-written list of choices, even where it has lost its class name.
        return {"_diffusers_version": None} | read_json(path) | ({IS_LATENT: True} if self.is_latent else {})

    @cached_property
    def weights_source(self) -> Checkpoint:
        """This checkpoint or, if it is a calibration alone, the one that it was fitted to."""
        if self.has_weights or not any((self.folder / at / SCHEDULER_FILE).is_file() for at in ("", "scheduler")):
            return self
        config = self.scheduler_config()
        if "calibrations" not in config:
            return self
        if isinstance(name := config.get("base_model"), str):
            return Checkpoint(name, **{key: value for key, value in self._hub_options.items() if key != "revision"})
        found = next((each for each in self._places_of_model() if each.is_dir() and Checkpoint(each).has_weights), None)
        if found is None:
            raise ValueError(
                f"{self.name} is a calibration of a local model that is not beside it; "
                "load that model, with this as its scheduler"
            )
        return Checkpoint(found)

    def _places_of_model(self) -> Iterator[Path]:
        """The calibration may have been moved with its model, or alone."""
        settings, folder = self.folder / SETTINGS_FILE, self.folder.resolve()
        notes = read_json(settings) if settings.is_file() else {}
        if isinstance(relative := notes.get("model_from_here"), str):
            yield folder / relative
        if isinstance(absolute := notes.get("model"), str):
            yield Path(absolute)
            parts = Path(absolute).parts[1:]
            yield from (above.joinpath(*parts[-count:]) for above in folder.parents for count in range(1, len(parts)))

    def notes_for(self, folder: Path) -> dict[str, str]:
        """What a calibration in `folder` records, to find these weights again."""
        if not self.is_local:
            return {"model": self.name}
        own, other = self.folder.resolve(), folder.expanduser().resolve()
        relative = {"model_from_here": Path(os.path.relpath(own, other)).as_posix()} if own.drive == other.drive else {}
        return {"model": str(own)} | relative

    def load_unet(self, **loading_options: Any) -> UNet2DModel:
        if self.is_other_pipeline:
            raise ValueError(
                f"{self.name} is a {self.components.get('_class_name')}, and this needs a UNet2DModel. Only sample, "
                "calibrate, sweep, evaluate and edit take it; in Python, give its own pipeline a ddim-ext scheduler"
            )
        unet = self._load("unet", {"UNet2DModel": UNet2DModel}, loading_options)
        for key, (low, high) in _LATE_OPTIONS.items():
            if unet.config[key] is not None or key not in _MAY_BE_NULL:
                checks.number(f"{key} in the config.json of {self.name}", unet.config[key], low, high)
        return unet

    def load_autoencoder(self, **loading_options: Any) -> Any:
        """None for a pixel model."""
        return self._autoencoder and self._load(self._autoencoder, _AUTOENCODERS, loading_options)

    def _load(self, subfolder: str, classes: dict[str, Any], loading_options: dict[str, Any]) -> Any:
        config_file = self._find(subfolder, "config.json")
        config = read_json(config_file)
        kind = config.get("_class_name")
        if config.get("quantization_config"):  # some quantizers fetch their kernels from the Hub and run them
            raise ValueError(f"{self.name} is quantized; load its unet yourself, and pass that as `unet=`")
        if not isinstance(kind, str) or kind not in classes:
            raise ValueError(f"{self.name} holds a {kind or 'model of another library'}, not a {' or '.join(classes)}")
        try:
            model, report = classes[kind].from_pretrained(
                str(self.folder) if self.is_local else self.name,
                subfolder=None if config_file.parent == self.folder else subfolder,
                output_loading_info=True,
                **self._hub_options | loading_options,
            )
        except _CONFIG_FAULTS as error:
            raise ValueError(
                f"the weights of {self.name} do not fit its config.json: {str(error).split('. If')[0]}"
            ) from error
        # diffusers only warns of these, and goes on with random layers.
        if strays := [*report["missing_keys"], *set(report["unexpected_keys"]) - _SPARE_WEIGHTS]:
            raise ValueError(f"the weights of {self.name} do not fit its config.json, from {min(strays)} on")
        model.register_to_config(_name_or_path=str(config_file.parent))  # which shows whether it came from the Hub
        return model
