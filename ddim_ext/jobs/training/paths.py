"""A teacher's paths, solved once and kept on disk in small files."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.jobs.processes import Processes
from ddim_ext.jobs.sampler import Sampler
from ddim_ext.jobs.storage import open_tensors, write_tensors
from ddim_ext.jobs.training.data import Batch, Draw
from ddim_ext.sampling import run_scheduler

_CALLS = 20
_PURPOSE = "teacher path"


class TeacherPaths:
    """For each of `count` noises, the teacher's states at the student's later timesteps, and its image."""

    def __init__(self, folder: Path, teacher: Sampler, timesteps: Tensor, count: int, processes: Processes) -> None:
        self._folder, self._count, self._seed = folder, count, teacher.seed
        self._shape, self._num_classes = teacher.pipe.image_shape, teacher.pipe.num_classes
        self._per_file = max(1, 64 * 32 * 32 // (self._shape[1] * self._shape[2]))
        folder.mkdir(exist_ok=True)
        missing = [first for first in range(0, count, self._per_file) if not self._file(first).exists()]
        processes.wait()

        scheduler, calls = teacher.accurate_solver(max(_CALLS, 3 * len(timesteps)))
        scheduler.set_timesteps(calls)
        grid = _through(scheduler.timesteps, timesteps[1:], len(scheduler))
        scheduler.set_timesteps(timesteps=grid)
        landings = {*((grid[:, None] == timesteps[1:]).nonzero()[:, 0] - 1).tolist(), len(grid) - 1}
        network, device = teacher.pipe.network, processes.device

        def solve(indices: Sequence[int]) -> Tensor:
            states = []

            def keep(index: int, _: Tensor, state: Tensor) -> Tensor:
                states.extend([state] * (index in landings))
                return state

            labels = teacher.pipe.checked_labels(teacher.labels(indices), len(indices))
            run_scheduler(network, scheduler, teacher.noise(indices, _PURPOSE).to(device), labels, after_step=keep)
            return torch.stack(states, dim=1).cpu()

        files = (range(first, min(first + self._per_file, count)) for first in processes.share(missing))
        share, unsaved = [index for indices in files for index in indices], []
        for indices, batch in processes.counted("teacher paths", teacher.in_batches(share, solve, calls), len(share)):
            for index, states in zip(indices, batch, strict=True):
                unsaved.append(states)
                if (index + 1) % self._per_file == 0 or index + 1 == count:
                    write_tensors(self._file(index), {"states": torch.stack(unsaved)})
                    unsaved.clear()
        processes.wait()

    def __len__(self) -> int:
        return self._count

    def _file(self, index: int) -> Path:
        return self._folder / f"{index // self._per_file}.safetensors"

    def __call__(self, draw: Draw) -> Batch:
        indices, states = draw.indices, []
        for index in indices:
            with open_tensors(self._file(index)) as file:
                states.append(file.get_slice("states")[index % self._per_file])
        noise = draw_noise(generators_for(self._seed, indices, _PURPOSE), self._shape)
        labels = {"labels": torch.tensor(indices) % self._num_classes} if self._num_classes else {}
        return {"noise": noise, "states": torch.stack(states), **labels}


def _through(grid: Tensor, stops: Tensor, total: int) -> Tensor:
    """`grid`, begun at the top level and with its nearest entries moved onto `stops`."""
    nearest = (grid[:, None] - stops).abs().argmin(0) if len(stops) else stops
    kept = torch.ones(len(grid), dtype=torch.bool).index_fill(0, nearest, False)
    kept[0] = False
    return torch.cat([torch.tensor([total - 1]), grid[kept], stops]).unique().flip(0)
