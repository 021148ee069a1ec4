"""One cell of a sweep: a sampler's time, its error and its distances to reference images."""

import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddim_ext.core import metrics
from ddim_ext.evaluation.scoring import Scorer
from ddim_ext.io import pixels
from ddim_ext.io.storage import Stored
from ddim_ext.runtime.processes import Processes
from ddim_ext.sampler import Sampler

PICTURES = 8


def measure_cell(
    sampler: Sampler, processes: Processes, scorer: Scorer | None, converged: Tensor, count: int
) -> Stored:
    compared, seconds = torch.zeros_like(converged), torch.zeros((), dtype=torch.float64)

    def batches(share: Sequence[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        started = time.perf_counter()
        for indices, images in sampler.images(share):
            images = images.cpu()
            seconds.add_(time.perf_counter() - started)
            kept = [index for index in indices if index < len(compared)]
            compared[kept] = images[: len(kept)]
            yield indices, pixels.quantize(images.nan_to_num())  # a sampler that diverges shows as a NaN error
            started = time.perf_counter()

    distances = {}
    if scorer is None:
        for _ in batches(processes.share(range(count))):
            pass
    else:
        scores = scorer.score(batches, count)
        distances = {name: getattr(scores, name) for name in ("fid", "kid", "kid_standard_error", "fid_standard_error")}
    images = processes.total(compared)
    figures = {
        "seconds_per_image": processes.total(seconds).item() / count,
        "error": 2 * metrics.pixel_error(images, converged),  # on [−1, 1]
        "sharpness": metrics.sharpness(images, converged),
    }
    return {"images": pixels.quantize(images[:PICTURES].nan_to_num())}, figures | distances
