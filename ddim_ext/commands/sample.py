"""`ddim-ext sample`: numbered PNGs, written as they are made."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from ddim_ext.io import pixels
from ddim_ext.io.runs import run_folder
from ddim_ext.io.storage import write_image, write_text
from ddim_ext.options import SampleOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.sampler import Sampler

_SHEET_IMAGES = 64


@dataclass
class SampleResult:
    output_dir: Path
    num_images: int
    num_new: int
    calls_per_image: int

    def __str__(self) -> str:
        return f"{self.num_images} images ({self.num_new} new, {self.calls_per_image} calls each) in {self.output_dir}"


@job(SampleOptions)
def sample(options: SampleOptions) -> SampleResult:
    """Write `num_images` PNGs named by their index, with a contact sheet and the settings beside them."""
    processes = Processes(options.device)
    sampler = Sampler(options.model, options, processes.device)
    pixels.mode_for(sampler.pipe.image_shape[0])
    settings = {"job": "sample", **sampler.model_settings(), **sampler.sampler_settings()}
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        written = {int(path.stem) for path in folder.glob("[0-9]" * 6 + ".png")}
        if written and max(written) >= options.num_images:
            raise ValueError(
                f"{folder} holds a run of more than {options.num_images} images; choose another output_dir"
            )
        missing = [index for index in range(options.num_images) if index not in written]
        processes.wait()  # everyone lists the folder before anyone adds to it

        bar = processes.progress("sampling", total=options.num_images, initial=len(written), unit="image")
        with bar, ThreadPoolExecutor(1) as writer:
            writing: Future[None] | None = None
            for indices, images in sampler.images(processes.share(missing)):
                if writing is not None:
                    writing.result()
                # Only CUDA lets a second thread wait for the device. On MPS that can abort the process.
                writing = writer.submit(_write_images, folder, indices, images if images.is_cuda else images.cpu())
                bar.update(min(len(indices) * processes.count, bar.total - bar.n))
            if writing is not None:
                writing.result()
        processes.wait()
        if processes.is_main:
            _write_contact_sheet(folder, min(options.num_images, _SHEET_IMAGES))
    return SampleResult(folder, options.num_images, len(missing), sampler.calls)


def _image_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06d}.png"


def _write_images(folder: Path, indices: Sequence[int], images: Tensor) -> None:
    for index, image in zip(indices, pixels.quantize(images), strict=True):
        write_image(_image_path(folder, index), pixels.to_pil(image))


def _write_contact_sheet(folder: Path, count: int) -> None:
    """An SVG, because FID tools would count a PNG or a JPEG among the samples."""
    images = [pixels.to_pixels(Image.open(_image_path(folder, index))) for index in range(count)]
    sheet, encoded = pixels.square_sheet(images), io.BytesIO()
    sheet.save(encoded, format="png")
    size, data = f'width="{sheet.width}" height="{sheet.height}"', base64.b64encode(encoded.getvalue()).decode()
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><image {size} href="data:image/png;base64,{data}"/></svg>\n'
    write_text(folder / "contact_sheet.svg", svg)
