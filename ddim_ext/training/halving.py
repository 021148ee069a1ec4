"""Progressive distillation: each stage halves the steps."""

import torch
from torch import Tensor

from ddim_ext.core import process
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.plans import sample
from ddim_ext.core.tensors import per_sample, to_device_async
from ddim_ext.models.unets import label_conditions
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.training.data import Batch, TrainingImages

_LEAD_IN_CALLS = 4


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
        ode = None if whole is None else ProbabilityFlowScheduler.default_for(whole.config, thresholding=False)
        if ode is not None and ode.most_tuned_steps > len(student):
            grid = torch.linspace(ode.most_tuned_steps - 1, len(student) - 1, _LEAD_IN_CALLS + 1)
            self._lead_in = ode.make_plan(timesteps=grid.round().unique_consecutive())

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        noise, labels = batch["noise"], batch.get("labels")
        timesteps = self._student.timesteps[(batch["uniform"] * self._steps).long()]
        noisy = self._student.add_noise(batch["clean"], noise, timesteps)
        top = self._top_rows(timesteps, noisy)
        noisy[top] = noise[top]  # sampling starts from plain noise
        target = self.target(noisy, timesteps, labels)
        estimate = self._student.estimate_clean(network(noisy, timesteps, labels), timesteps, noisy)
        weight = self._student.level_at(timesteps).sigma_bar.pow(-2).clamp(min=1)
        return (per_sample(weight, noisy) * (estimate - target).square()).mean()

    def _top_rows(self, timesteps: Tensor, noisy: Tensor) -> Tensor:
        return to_device_async((timesteps == len(self._student) - 1).nonzero().flatten(), noisy.device)

    @torch.inference_mode()
    def target(self, noisy: Tensor, timesteps: Tensor, labels: Tensor | None = None) -> Tensor:
        """The x̂₀ with which one student step lands where the teacher's two do."""
        state, top = noisy.clone(), self._top_rows(timesteps, noisy)
        if self._lead_in is not None and len(top):
            conditions = label_conditions(None if labels is None else labels[top])
            # The plan's last call would be at the student's top, where the two steps below begin.
            state[top] = sample(
                denoiser_of(self._teacher), self._lead_in, noisy[top], conditions, progress=lambda calls: calls[:-1]
            )
        for level in (timesteps, timesteps - self._stride // 2):
            state = self._fine.step(self._teacher(state, level, labels), level, state).prev_sample
        step = process.posterior(self._student.level_at(timesteps), self._student.level_at(timesteps - self._stride), 0)
        noisy_weight, clean_weight, _ = (per_sample(each, noisy) for each in step)
        return (state - noisy_weight * noisy) / clean_weight
