"""Uploads a pipeline, a calibration or both to the Hub with their card, and nothing else that lies beside them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import create_repo, get_token, list_repo_files, snapshot_download, upload_folder
from huggingface_hub.utils import httpx

from ddim_ext.calibration.binding import require_bound
from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.io.cards import CARD_PICTURE, card_for_repo
from ddim_ext.models.checkpoints import CONFIG_FILES, RECORD, SCHEDULER_FILE, Checkpoint, is_hub_id, read_json
from ddim_ext.schedulers.config import stock_class
from ddim_ext.schedulers.stock import nearest_stock_pipeline
from ddim_ext.specs import saved_scheduler, scheduler_in

_WEIGHT_FILES = ["diffusion_pytorch_model*", "unet/diffusion_pytorch_model*"]


@dataclass
class PushResult:
    repo_id: str
    url: str

    def __str__(self) -> str:
        return f"Pushed to {self.url}"


@contextmanager
def _reaching_the_hub() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise ConnectionError(f"cannot reach the Hub ({error}); the folder is unchanged, so push it again") from error


@_reaching_the_hub()
def open_repo(repo_id: str, private: bool) -> PushResult:
    """Create the repository if need be, which proves that a push would be allowed."""
    if get_token() is None:
        raise ValueError("a push needs a Hub token; run `hf auth login`, or set HF_TOKEN")
    url = create_repo(repo_id, private=private or None, exist_ok=True)
    return PushResult(url.repo_id, str(url))


@_reaching_the_hub()
def push_folder(folder: Path, repo_id: str, private: bool = False) -> PushResult:
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    checkpoint = Checkpoint(folder)
    with TemporaryDirectory() as name:
        staging, has_model = Path(name), _stage(checkpoint, Path(name))
        result = open_repo(repo_id, private)
        there = list_repo_files(result.repo_id)
        joins_a_model = not checkpoint.has_weights and bool(
            {"config.json", "unet/config.json", "model_index.json"} & {*there}
        )
        if joins_a_model:
            _require_loads(Checkpoint(staging), _fetched(result.repo_id, CONFIG_FILES + _WEIGHT_FILES))
        else:  # a model keeps its own card
            if (card := folder / "README.md").is_file():
                (staging / card.name).write_bytes(card_for_repo(card.read_bytes(), result.repo_id, has_model))
            if (folder / CARD_PICTURE).is_file():
                shutil.copy(folder / CARD_PICTURE, staging)
        # A scheduler of ours from an earlier push would load in place of this one's.
        is_left_over = SCHEDULER_FILE in there and not (staging / SCHEDULER_FILE).exists()
        is_left_over = is_left_over and RECORD in read_json(
            _fetched(result.repo_id, [SCHEDULER_FILE]).folder / SCHEDULER_FILE
        )
        upload_folder(
            repo_id=result.repo_id,
            folder_path=staging,
            commit_message="Upload with ddim-ext",
            delete_patterns=[SCHEDULER_FILE] if is_left_over else None,
        )
    return result


def _stage(checkpoint: Checkpoint, staging: Path) -> bool:
    """Save a checkpoint afresh, which drops local paths and pickles. Says whether the result finds its weights."""
    config = checkpoint.scheduler_config()
    if checkpoint.has_weights or "calibrations" not in config:
        own = checkpoint.model_config()
        nearest_stock_pipeline(
            checkpoint.load_unet(), _scheduler_of(own), checkpoint.load_autoencoder()
        ).save_pretrained(staging)
        if config != own:
            _scheduler_of(config).save_pretrained(staging)
        _require_loads(Checkpoint(staging), Checkpoint(staging), checkpoint.name)
        return True
    base = config.get("base_model")
    base = base if base and is_hub_id(base) else None
    _scheduler_of(config | {"base_model": base}).save_pretrained(staging)
    if base is not None:
        try:
            _require_loads(Checkpoint(staging), Checkpoint(base), checkpoint.name)
        except FileNotFoundError as error:
            raise ValueError(f"the base_model of {checkpoint.name} would not load: {error}") from error
    return base is not None


def _scheduler_of(config: dict[str, Any]) -> Any:
    stock = stock_class(config.get("_class_name"))
    return stock.from_config(config) if stock else saved_scheduler(config)


def _require_loads(sampler: Checkpoint, model: Checkpoint, name: str = "the calibration") -> None:
    if RECORD not in sampler.scheduler_config():  # stock's own, which stock has just built
        return
    sampler.name = name
    try:
        scheduler = scheduler_in(sampler, model.model_config())
        # Another kind of pipeline may be too large to fetch for this.
        if isinstance(scheduler, CalibratedScheduler) and not model.is_other_pipeline:
            require_bound(scheduler.config, model.load_unet())
    except ValueError as error:
        raise ValueError(f"{name} would not load from the Hub, so nothing was pushed: {error}") from error


def _fetched(repo_id: str, patterns: list[str]) -> Checkpoint:
    return Checkpoint(snapshot_download(repo_id, allow_patterns=patterns))
