"""What a training run leaves beside its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ddim_ext import checks
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.io import pixels, reports
from ddim_ext.io.storage import write_image, write_text
from ddim_ext.models.checkpoints import read_json
from ddim_ext.samplers.unet import quiet_pipeline

REPORT_FILE = "report.json"


@dataclass
class TrainingResult:
    output_dir: Path
    figures: list[dict[str, Any]]
    url: str | None = None

    def __str__(self) -> str:
        pushed = f", and at {self.url}" if self.url else ""
        return f"{reports.markdown_table(self.figures)}\nThe pipeline and its card are in {self.output_dir}{pushed}"


def write_report(folder: Path, **content: Any) -> None:
    """Written last, so it marks the folder's work as finished."""
    write_text(folder / REPORT_FILE, json.dumps({"format_version": checks.FORMAT_VERSION, **content}) + "\n")


def read_report(folder: Path) -> dict[str, Any]:
    report = read_json(folder / REPORT_FILE)
    checks.readable_format(folder / REPORT_FILE, report.get("format_version"))
    return report


def sample_sheet(unet: Any, scheduler: Any, precision: str, autoencoder: Any) -> Image.Image:
    """The same sixteen noises each time, or four if the images are large."""
    pipe = quiet_pipeline(unet, scheduler, precision, autoencoder)
    count = 16 if pipe.image_shape[1] <= 64 else 4
    noise = draw_noise(generators_for(0, range(count), "preview"), pipe.sample_shape)
    labels = pipe.classes.in_turn(range(count)) if pipe.classes else None
    images = pipe(latents=noise, class_labels=labels, output_type="pt").images
    return pixels.square_sheet(pixels.quantize(images.nan_to_num()))


def write_preview(
    folder: Path, name: str, unet: Any, scheduler: Any, precision: str, autoencoder: Any, update: int
) -> None:
    path = folder / "previews" / f"{name}-{update:07d}.png"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_image(path, sample_sheet(unet, scheduler, precision, autoencoder))


def loss_curve(losses: Sequence[float]) -> list[tuple[float, float]]:
    """At most a hundred points, each the mean of a run of updates."""
    runs = np.array_split(np.arange(len(losses)), min(100, len(losses)))
    values = np.asarray(losses)
    return [(int(run[-1]) + 1, float(values[run].mean())) for run in runs]


def losses_from(curve: Sequence[Sequence[float]]) -> list[float]:
    """A loss for each update, as far as a curve keeps them."""
    ends, means = zip(*curve, strict=True)
    return np.repeat(means, np.diff(ends, prepend=0)).tolist()


def write_loss_plot(folder: Path, curves: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    reports.write_plot(folder / "loss.png", "update", {"loss": curves}, log_x=False)
