"""Trajectory distillation: the student follows a teacher's paths, which are solved once and kept on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.core.plans import Step, sample
from ddim_ext.io.shards import Shards
from ddim_ext.models.unets import label_conditions, rows_in_turn
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.unet import UNetSampler
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.training.data import Batch, Draw

_CALLS = 20
_PURPOSE = "teacher path"


class TeacherPaths:
    """For each of `count` noises, the teacher's states at the student's later timesteps, and its image."""

    def __init__(self, folder: Path, teacher: UNetSampler, timesteps: Tensor, count: int, processes: Processes) -> None:
        self._shards, self._count, self._seed = Shards(folder, "states"), count, teacher.seed
        self._shape, self._num_classes = teacher.sample_shape, teacher.pipe.num_classes
        self._per_file = max(1, 64 * 32 * 32 // (self._shape[1] * self._shape[2]))
        missing = [first for first in range(0, count, self._per_file) if first // self._per_file not in self._shards]
        processes.wait()

        scheduler, calls = teacher.accurate_solver(max(_CALLS, 3 * len(timesteps)))
        top = getattr(scheduler, "most_tuned_steps", len(scheduler)) - 1
        grid = _through(scheduler.make_plan(calls).grid, timesteps[1:], top)
        plan = scheduler.make_plan(timesteps=grid)
        landings = {*((grid[:, None] == timesteps[1:]).nonzero()[:, 0] - 1).tolist(), len(grid) - 1}
        network, device = teacher.pipe.network, processes.device

        def solve(indices: Sequence[int]) -> Tensor:
            states = []

            def keep(index: int, step: Step) -> None:
                states.extend([step.state] * (index in landings))

            labels = teacher.pipe.checked_labels(teacher.labels(indices), len(indices))
            noise = teacher.noise(indices, _PURPOSE).to(device)
            sample(denoiser_of(network), plan, noise, label_conditions(labels), after_step=keep)
            return torch.stack(states, dim=1).cpu()

        files = (range(first, min(first + self._per_file, count)) for first in processes.share(missing))
        share, unsaved = [index for indices in files for index in indices], []
        for indices, batch in processes.counted("teacher paths", teacher.in_batches(share, solve, calls), len(share)):
            for index, states in zip(indices, batch, strict=True):
                unsaved.append(states)
                if (index + 1) % self._per_file == 0 or index + 1 == count:
                    self._shards.write(index // self._per_file, torch.stack(unsaved))
                    unsaved.clear()
        processes.wait()

    def __len__(self) -> int:
        return self._count

    def __call__(self, draw: Draw) -> Batch:
        states = torch.stack([self._shards.read(*divmod(index, self._per_file)) for index in draw.indices])
        noise = draw_noise(generators_for(self._seed, draw.indices, _PURPOSE), self._shape)
        labels = rows_in_turn(draw.indices, self._num_classes)
        return {"noise": noise, "states": states} | ({} if labels is None else {"labels": labels})


@dataclass
class Trajectory:
    """The student samples from a path's noise, and is pulled to the teacher's state after each step."""

    examples: TeacherPaths
    student: GeneralizedDDIMScheduler

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        errors = []

        def compare(index: int, step: Step) -> Tensor:
            errors.append(F.l1_loss(step.state, batch["states"][:, index]))
            return step.state.detach()  # each step learns to mend the error that it is handed

        plan, conditions = self.student.make_plan(self.student.distilled_steps), label_conditions(batch.get("labels"))
        sample(denoiser_of(network), plan, batch["noise"], conditions, after_step=compare)
        return torch.stack(errors).mean()


def _through(grid: Tensor, stops: Tensor, top: int) -> Tensor:
    """`grid`, begun at `top` and with its nearest entries moved onto `stops`."""
    nearest = (grid[:, None] - stops).abs().argmin(0) if len(stops) else stops
    kept = torch.ones(len(grid), dtype=torch.bool).index_fill(0, nearest, False)
    kept[0] = False
    return torch.cat([torch.tensor([top]), grid[kept], stops]).unique().flip(0)
