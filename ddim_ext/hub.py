"""Uploads a pipeline and its card to the Hub, and nothing else that lies beside them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import create_repo, get_token, upload_folder
from huggingface_hub.utils import httpx

from ddim_ext.io.cards import CARD_PICTURE, THIS_FOLDER
from ddim_ext.models.checkpoints import SCHEDULER_FILE, Checkpoint
from ddim_ext.schedulers.config import stock_class
from ddim_ext.schedulers.stock import nearest_stock_pipeline
from ddim_ext.specs import saved_scheduler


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
    config = checkpoint.scheduler_config()
    with TemporaryDirectory() as staging:
        # Saving again drops local paths and pickles, and names stock classes only.
        stock = stock_class(config.get("_class_name"))
        scheduler = stock.from_config(config) if stock else saved_scheduler(config)
        is_calibration_alone = "calibrations" in config and (folder / SCHEDULER_FILE).is_file()
        saved = scheduler if is_calibration_alone else nearest_stock_pipeline(checkpoint.load_unet(), scheduler)
        saved.save_pretrained(staging)
        result = open_repo(repo_id, private)
        if (folder / "README.md").is_file():
            card = (folder / "README.md").read_bytes()
            by_id = THIS_FOLDER.replace(".", result.repo_id)
            Path(staging, "README.md").write_bytes(card.replace(THIS_FOLDER.encode(), by_id.encode()))
        if (folder / CARD_PICTURE).is_file():
            shutil.copy(folder / CARD_PICTURE, staging)
        upload_folder(repo_id=result.repo_id, folder_path=staging, commit_message="Upload with ddim-ext")
    return result
