"""Choosing a device, and batches that fit it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "Invalid buffer size")


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or else CUDA, then MPS, then the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {str(error).splitlines()[0]}") from error


def default_batch_size(device: torch.device, shape: tuple[int, ...], passes: int = 1) -> int:
    """Enough pixels to fill the device, and few enough to stay in its memory or cache."""
    pixels = 8 * min(16, max(2, torch.get_num_threads())) * 32 * 32 if device.type == "cpu" else 64 * 32 * 32
    if device.type == "cuda":
        pixels = min(torch.cuda.get_device_properties(device).total_memory // 32_768, 1024 * 32 * 32)
    return max(1, pixels // (shape[-2] * shape[-1] * passes))


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for this. The CPU and MPS say it in a plain `RuntimeError`."""
    says_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[Callable[[int], Any]]:
    """Gives a function that seeds the device's global generator, whose state is put back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        if device.type == "cuda":
            yield torch.cuda.default_generators[device.index or 0].manual_seed
        else:
            yield (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed


def in_fitting_batches[Item, Result](
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result], owner: Any
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Each batch of `owner.batch_size` items, with its result. That size halves whenever memory runs out."""
    done = 0
    while done < len(items):
        batch = items[done : done + owner.batch_size]
        try:
            result = work(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise MemoryError(f"one image does not fit in the device's memory: {error}") from error
            owner.batch_size = len(batch) // 2
            continue
        done += len(batch)
        yield batch, result
