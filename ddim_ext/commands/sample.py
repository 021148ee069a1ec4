"""`ddim-ext sample`: numbered PNGs, written as they are made."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ddim_ext.io import pixels
from ddim_ext.io.numbered import image_path, write_missing
from ddim_ext.io.reports import as_svg
from ddim_ext.io.runs import run_folder
from ddim_ext.io.storage import write_text
from ddim_ext.options import SampleOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler

_SHEET_IMAGES = 64


@dataclass
class SampleResult:
    output_dir: Path
    num_images: int
    num_new: int
    calls_per_image: int
    passes_per_call: int

    def __str__(self) -> str:
        calls = f"{self.calls_per_image} calls each" + f", of {self.passes_per_call} passes" * (
            self.passes_per_call > 1
        )
        return f"{self.num_images} images ({self.num_new} new, {calls}) in {self.output_dir}"


@job(SampleOptions)
def sample(options: SampleOptions) -> SampleResult:
    """Write `num_images` PNGs named by their index, with a contact sheet and the settings beside them."""
    processes = Processes(options.device)
    sampler = open_sampler(options.model, options, processes.device)
    pixels.mode_for(sampler.image_shape[0])
    settings = {"job": "sample", **sampler.model_settings(), **sampler.sampler_settings()}
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        new = write_missing(folder, processes, options.num_images, "sampling", sampler.images)
        if processes.is_main:
            _write_contact_sheet(folder, min(options.num_images, _SHEET_IMAGES))
    return SampleResult(folder, options.num_images, new, sampler.calls, sampler.passes_per_call)


def _write_contact_sheet(folder: Path, count: int) -> None:
    images = [pixels.to_pixels(Image.open(image_path(folder, index))) for index in range(count)]
    write_text(folder / "contact_sheet.svg", as_svg(pixels.square_sheet(images)))
