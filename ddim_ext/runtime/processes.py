"""Sharing a job between the processes of `accelerate launch`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from ddim_ext.runtime.devices import pick_device


def require_synchronised(state: Any) -> None:
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched != state.num_processes:
        raise ValueError(
            f"{launched} processes were launched, but they would not synchronise because no GPU is in use; "
            "for CPU processes, set ACCELERATE_USE_CPU=true"
        )


class Processes:
    """This process's place among those launched. A plain run is a group of one."""

    def __init__(self, device: str | None) -> None:
        if device is None and os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
            device = "cpu"
        self.device = pick_device(device)
        self.index, self.count = 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._state = PartialState(cpu=device == "cpu")
            require_synchronised(self._state)
            self.device, self.index, self.count = (
                self._state.device,
                self._state.process_index,
                self._state.num_processes,
            )
        self.is_main = self.index == 0

    def share(self, indices: Sequence[int]) -> Sequence[int]:
        """This process's part. Nothing is padded, so no index is done twice."""
        return indices[self.index :: self.count]

    def wait(self) -> None:
        if self.count > 1:
            self._state.wait_for_everyone()

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over processes, on the CPU."""
        if self.count > 1:
            values = values.to(self.device, copy=True)
            torch.distributed.all_reduce(values)
        return values.cpu()

    def any(self, holds: bool) -> bool:
        """One answer for everyone, so that all take the same branch."""
        return bool(self.total(torch.tensor(int(holds))))

    def progress(self, description: str, iterable: Iterable[Any] | None = None, **options: Any) -> Any:
        # Slow updates keep a log file short.
        return tqdm(iterable, description, disable=not self.is_main, mininterval=1, **options)

    def counted[Batch: tuple[Sequence[int], Any]](
        self, description: str, batches: Iterable[Batch], total: int, leave: bool = True
    ) -> Iterator[Batch]:
        """`batches`, each of which begins with its images' indices, under a progress bar."""
        with self.progress(description, total=total, unit="image", leave=leave) as bar:
            for batch in batches:
                yield batch
                bar.update(len(batch[0]))
