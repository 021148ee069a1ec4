"""Accurate solutions of the ODE, which can be read at any noise level."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_ext.core.process import Level
from ddim_ext.sampling import NetworkCall, run_scheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler


@dataclass
class Paths:
    """Each noise's x̄ and its slope ε at every level of a fine grid, and its final image."""

    noise: Tensor
    sigma_bars: Tensor
    points: Tensor
    slopes: Tensor
    images: Tensor

    @classmethod
    def solve(cls, network: NetworkCall, ode: ProbabilityFlowScheduler, noise: Tensor, calls: int) -> "Paths":
        ode.set_timesteps(calls)
        points, slopes = torch.empty(2, calls, *noise.shape)
        filled = iter(range(calls))

        def recording(sample: Tensor, timestep: Tensor, labels: Tensor | None) -> Tensor:
            output, index, level = network(sample, timestep, labels), next(filled), ode.level_at(timestep)
            points[index] = sample if ode.is_variance_exploding else sample / level.alpha
            clean = ode.estimate_clean(output, timestep, points[index] * level.alpha)
            slopes[index] = (points[index] - clean) / level.sigma_bar
            return output

        images = run_scheduler(recording, ode, noise)
        return cls(noise, ode.sigmas[:-1], points, slopes, images)

    def joined(self, other: "Paths") -> "Paths":
        noise, images = torch.cat([self.noise, other.noise]), torch.cat([self.images, other.images])
        points, slopes = torch.cat([self.points, other.points], dim=1), torch.cat([self.slopes, other.slopes], dim=1)
        return Paths(noise, self.sigma_bars, points, slopes, images)

    def state_at(self, level: Level) -> Tensor:
        """By cubic Hermite interpolation in σ̄."""
        wanted = level.sigma_bar.float()
        index = int(((self.sigma_bars > wanted).sum() - 1).clamp(0, len(self.sigma_bars) - 2))
        span = self.sigma_bars[index + 1] - self.sigma_bars[index]
        share = (wanted - self.sigma_bars[index]) / span
        (start, end), (first, last) = self.points[index : index + 2], span * self.slopes[index : index + 2]
        bend = (1 - share) * (first - (end - start)) - share * (last - (end - start))
        return level.alpha * (start.lerp(end, share) + share * (1 - share) * bend)
