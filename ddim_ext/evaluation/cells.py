"""A sweep's cell: a sampler's time, error and distances to reference images, and its differences from another."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ddim_ext.core import metrics
from ddim_ext.evaluation.scoring import Scorer
from ddim_ext.io import pixels
from ddim_ext.io.storage import Stored
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.base import Sampler

PICTURES = 8


def measure_cell(
    sampler: Sampler, processes: Processes, scorer: Scorer | None, converged: Tensor, count: int
) -> Stored:
    compared, seconds = torch.zeros_like(converged), torch.zeros((), dtype=torch.float64)
    batch_times = []  # for an image

    def batches(share: Sequence[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        started = time.perf_counter()
        for indices, images in sampler.images(share):
            images = images.cpu()
            seconds.add_(elapsed := time.perf_counter() - started)
            batch_times.append(elapsed / len(indices))
            kept = [index for index in indices if index < len(compared)]
            compared[kept] = images[: len(kept)]
            yield indices, pixels.quantize(images.nan_to_num())  # a sampler that diverges shows as a NaN error
            started = time.perf_counter()

    distances: dict[str, Any] = {}
    detail: dict[str, Tensor] = {}
    if scorer is None:
        for _ in batches(processes.share(range(count))):
            pass
    else:
        scores, detail = scorer.score_in_detail(batches, count)
        distances = {name: getattr(scores, name) for name in ("fid", "fid_standard_error", "kid", "kid_standard_error")}
    images = processes.total(compared)
    errors = 2 * metrics.image_errors(images, converged)  # on [−1, 1]
    figures = _with_error(
        "seconds_per_image", processes.total(seconds).item() / count, metrics.standard_error(torch.tensor(batch_times))
    )
    figures |= _with_error("error", *metrics.mean_with_error(errors))
    figures |= _with_error("sharpness", *metrics.sharpness(images, converged))
    return detail | {"errors": errors, "images": pixels.quantize(images[:PICTURES].nan_to_num())}, figures | distances


def differences(cell: Stored, baseline: Stored, count: int) -> dict[str, Any]:
    """A cell's figures less the baseline's. The two share their noises, so the standard errors are of pairs."""
    (detail, figures), (other_detail, other_figures) = cell, baseline
    changes = {name: detail[name] - other_detail[name] for name in detail.keys() & other_detail.keys() - {"images"}}
    errors = {
        "error": "errors" in changes and metrics.standard_error(changes["errors"]),
        "fid": "fid_influences" in changes and metrics.standard_error(changes["fid_influences"], count),
        "kid": "kid_shares" in changes and metrics.sum_of_shares(changes["kid_shares"], changes["reference_shares"])[1],
    }
    found: dict[str, Any] = {}
    for name, error in errors.items():
        if figures.get(name) is not None:
            found |= _with_error(
                f"{name}_difference", figures[name] - other_figures[name], None if error is False else error
            )
    return found


def _with_error(name: str, value: float, standard_error: float | None) -> dict[str, Any]:
    return {name: value, f"{name}_standard_error": standard_error}
