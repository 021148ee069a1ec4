"""Choosing a device, and batches that fit it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or else CUDA, then MPS, then the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {str(error).splitlines()[0]}") from error


def default_batch_size(device: torch.device, shape: tuple[int, ...]) -> int:
    """Enough pixels to fill the device, and few enough to stay in its memory or cache."""
    pixels = 16 * 32 * 32 if device.type == "cpu" else 64 * 32 * 32
    if device.type == "cuda":
        pixels = min(torch.cuda.get_device_properties(device).total_memory // 32_768, 1024 * 32 * 32)
    return max(1, pixels // (shape[-2] * shape[-1]))


def in_fitting_batches(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result], owner: Any
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Each batch of `owner.batch_size` items, with its result. That size halves whenever memory runs out."""
    done = 0
    while done < len(items):
        batch = items[done : done + owner.batch_size]
        try:
            result = work(batch)
        except torch.OutOfMemoryError as error:
            if len(batch) == 1:
                raise MemoryError(f"one image does not fit in the device's memory: {error}") from error
            owner.batch_size = len(batch) // 2
            continue
        done += len(batch)
        yield batch, result
