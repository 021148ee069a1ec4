"""Accurate solutions of the ODE, which can be read at any noise level."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_ext.core.clipping import clipped_share
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.plans import Plan, Step, sample


@dataclass
class Paths:
    """Each noise's x̄ and its slope ε at every level of a fine grid, down to the clean sample at σ̄ = 0."""

    indices: range
    noise: Tensor
    sigma_bars: Tensor
    points: Tensor
    slopes: Tensor
    clipped_share: float

    @classmethod
    def solve(cls, network: NetworkCall, plan: Plan, noise: Tensor, indices: range) -> Paths:
        sigma_bars = torch.cat([plan.sigma_bars, torch.zeros(1)])
        alphas, (points, slopes) = plan.family.level(sigma_bars).alpha, torch.empty(2, len(sigma_bars), *noise.shape)
        origin, bounds = plan.family.level(sigma_bars.new_tensor(plan.origin)), []

        def record(index: int, step: Step) -> None:
            if index == 0:  # the noise belongs to a higher level, from which the first estimate carries it down
                bounds.append(step.bound)
                direction = (noise * plan.noise_scale - origin.alpha * step.clean) / origin.sigma
                points[0] = step.clean + sigma_bars[0] * direction
            slopes[index : index + 2] = (points[index] - step.clean) / sigma_bars[index]
            points[index + 1] = step.state / alphas[index + 1]

        if not sample(denoiser_of(network), plan, noise, {"indices": indices}, after_step=record).isfinite().all():
            raise ValueError("the network gave values that are not finite; check its weights and precision")
        return cls(indices, noise, sigma_bars.float(), points, slopes, clipped_share(bounds[0]))

    @property
    def samples(self) -> Tensor:
        return self.points[-1]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> Paths:
        curves = self.points[:, rows], self.slopes[:, rows]
        return Paths(self.indices[rows], self.noise[rows], self.sigma_bars, *curves, self.clipped_share)

    def joined(self, later: Paths) -> Paths:
        indices, noise = range(self.indices.start, later.indices.stop), torch.cat([self.noise, later.noise])
        curves = torch.cat([self.points, later.points], dim=1), torch.cat([self.slopes, later.slopes], dim=1)
        share = (self.clipped_share * len(self) + later.clipped_share * len(later)) / len(indices)
        return Paths(indices, noise, self.sigma_bars, *curves, share)

    def _interval_of(self, sigma_bar: float) -> tuple[slice, Tensor]:
        """The two levels around this one, and how far it lies from the first to the second."""
        index = int(((self.sigma_bars > sigma_bar).sum() - 1).clamp(0, len(self.sigma_bars) - 2))
        upper, lower = self.sigma_bars[index : index + 2]
        return slice(index, index + 2), (sigma_bar - upper) / (lower - upper)

    def point_at(self, sigma_bar: float) -> Tensor:
        """x̄, by cubic Hermite interpolation in σ̄. Above the first level the path is straight."""
        if sigma_bar > self.sigma_bars[0]:
            return self.points[0] + (sigma_bar - self.sigma_bars[0]) * self.slopes[0]
        ends, share = self._interval_of(sigma_bar)
        (start, end), (first, last) = self.points[ends], self.sigma_bars[ends].diff() * self.slopes[ends]
        bend = (1 - share) * (first - (end - start)) - share * (last - (end - start))
        return start.lerp(end, share) + share * (1 - share) * bend

    def estimate_at(self, sigma_bar: float) -> Tensor:
        """x̂₀, by linear interpolation."""
        ends, share = self._interval_of(sigma_bar)
        first, last = (
            x - level * slope
            for x, level, slope in zip(self.points[ends], self.sigma_bars[ends], self.slopes[ends], strict=True)
        )
        return first.lerp(last, share.clamp(min=0))
