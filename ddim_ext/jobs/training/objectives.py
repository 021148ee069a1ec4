"""What the loop can minimise: DDPM's loss, progressive halving, and the fit to a teacher's paths."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_ext.core import process
from ddim_ext.jobs.training.data import Batch, TrainingImages
from ddim_ext.jobs.training.paths import TeacherPaths
from ddim_ext.sampling import NetworkCall, run_scheduler
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

_LEAD_IN_CALLS = 4


@dataclass
class Denoising:
    """The squared error of the network's own prediction type."""

    examples: TrainingImages
    scheduler: GeneralizedDDIMScheduler

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        clean, noise = batch["clean"], batch["noise"]
        timesteps = (batch["uniform"] * len(self.scheduler)).long()
        output = network(self.scheduler.add_noise(clean, noise, timesteps), timesteps, batch.get("labels"))
        kind = self.scheduler.config.prediction_type
        if kind == "v_prediction":
            return F.mse_loss(output, self.scheduler.get_velocity(clean, noise, timesteps))
        return F.mse_loss(output, noise if kind == "epsilon" else clean)


class Halving:
    """One student step for two of the teacher's (Salimans and Ho, arXiv 2202.00512).

    `student` holds the student's grid. If the teacher's schedule reaches higher, give it as `whole`:
    the student's first step then stands for the teacher's path from its own top level.
    """

    def __init__(
        self,
        examples: TrainingImages,
        teacher: NetworkCall,
        student: GeneralizedDDIMScheduler,
        whole: GeneralizedDDIMScheduler | None = None,
    ) -> None:
        self.examples = examples
        self._teacher, self._student = teacher, student
        self._steps = student.config.distilled_steps
        self._stride = len(student) // self._steps
        student.set_timesteps(self._steps)
        self._fine = GeneralizedDDIMScheduler.from_config(student.config)
        self._fine.set_timesteps(2 * self._steps)
        self._lead_in = None
        if whole is not None and len(whole) > len(student):
            self._lead_in = ProbabilityFlowScheduler.from_config(whole.config, thresholding=False)
            grid = torch.linspace(len(whole) - 1, len(student) - 1, _LEAD_IN_CALLS + 1)
            self._lead_in.set_timesteps(timesteps=grid.round().unique_consecutive())

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        noise, labels = batch["noise"], batch.get("labels")
        timesteps = self._student.timesteps[(batch["uniform"] * self._steps).long()]
        noisy = self._student.add_noise(batch["clean"], noise, timesteps)
        top = self._top_rows(timesteps, noisy)
        noisy[top] = noise[top]  # sampling starts from plain noise
        target = self.target(noisy, timesteps, labels)
        estimate = self._student.estimate_clean(network(noisy, timesteps, labels), timesteps, noisy)
        weight = self._student.level_at(timesteps).sigma_bar.pow(-2).clamp(min=1)
        return (process.per_sample(weight, noisy) * (estimate - target).square()).mean()

    def _top_rows(self, timesteps: Tensor, noisy: Tensor) -> Tensor:
        return process.sent((timesteps == len(self._student) - 1).nonzero().flatten(), noisy.device)

    @torch.inference_mode()
    def target(self, noisy: Tensor, timesteps: Tensor, labels: Tensor | None = None) -> Tensor:
        """The x̂₀ with which one student step lands where the teacher's two do."""
        state, top = noisy.clone(), self._top_rows(timesteps, noisy)
        if self._lead_in is not None and len(top):
            calls, chosen = len(self._lead_in.timesteps) - 1, None if labels is None else labels[top]
            state[top] = run_scheduler(
                self._teacher, self._lead_in, noisy[top], chosen, progress=lambda grid: grid[:calls]
            )
        for level in (timesteps, timesteps - self._stride // 2):
            state = self._fine.step(self._teacher(state, level, labels), level, state).prev_sample
        step = process.posterior(self._student.level_at(timesteps), self._student.level_at(timesteps - self._stride), 0)
        noisy_weight, clean_weight, _ = (process.per_sample(each, noisy) for each in step)
        return (state - noisy_weight * noisy) / clean_weight


@dataclass
class Trajectory:
    """The student samples from a path's noise, and is pulled to the teacher's state after each step."""

    examples: TeacherPaths
    student: GeneralizedDDIMScheduler

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        errors = []

        def compare(index: int, _: Tensor, state: Tensor) -> Tensor:
            errors.append(F.l1_loss(state, batch["states"][:, index]))
            return state.detach()  # each step learns to mend the error that it is handed

        self.student.set_timesteps(self.student.config.distilled_steps)
        run_scheduler(network, self.student, batch["noise"], batch.get("labels"), after_step=compare)
        return torch.stack(errors).mean()
