"""A job's images as PNGs named by their index, written while the next batch is made."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from ddim_ext.io import pixels
from ddim_ext.io.shards import Rows
from ddim_ext.io.storage import write_image
from ddim_ext.runtime.processes import Processes


def image_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06d}.png"


def write_missing(
    folder: Path, processes: Processes, count: int, description: str, make: Callable[[Sequence[int]], Rows]
) -> int:
    """Complete the first `count` images with what `make` gives in [0, 1], and say how many were missing."""
    written = {int(path.stem) for path in folder.glob("[0-9]" * 6 + ".png")}
    if written and max(written) >= count:
        raise ValueError(f"{folder} holds a run of more than {count} images; choose another output_dir")
    missing = [index for index in range(count) if index not in written]
    processes.wait()  # everyone lists the folder before anyone adds to it

    bar = processes.progress(description, total=count, initial=len(written), unit="image")
    with bar, ThreadPoolExecutor(1) as writer:
        writing: Future[None] | None = None
        for indices, images in make(processes.share(missing)):
            if writing is not None:
                writing.result()
            # Only CUDA lets a second thread wait for the device. On MPS that can abort the process.
            writing = writer.submit(_write_images, folder, indices, images if images.is_cuda else images.cpu())
            bar.update(min(len(indices) * processes.count, bar.total - bar.n))
        if writing is not None:
            writing.result()
    processes.wait()
    return len(missing)


def _write_images(folder: Path, indices: Sequence[int], images: Tensor) -> None:
    for index, image in zip(indices, pixels.quantize(images), strict=True):
        write_image(image_path(folder, index), pixels.to_pil(image))
