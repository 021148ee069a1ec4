"""Accurate ODE paths, and the grid and updates that follow them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_ext.core import grids, process, spectral
from ddim_ext.core.metrics import pixel_error
from ddim_ext.core.process import Level
from ddim_ext.core.spectral import Update
from ddim_ext.sampling import NetworkCall, run_scheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

_HALF_PRECISION_NOISE = 0.002  # the spread of a bfloat16 network's output about its float32 value
_FIRST_MOVES = (1.6, 1.4, 1.25)  # factors on a grid's top, bottom and power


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

    def state_at(self, level: Level) -> Tensor:
        """By cubic Hermite interpolation in σ̄."""
        wanted = level.sigma_bar.float()
        index = int(((self.sigma_bars > wanted).sum() - 1).clamp(0, len(self.sigma_bars) - 2))
        span = self.sigma_bars[index + 1] - self.sigma_bars[index]
        share = (wanted - self.sigma_bars[index]) / span
        (start, end), (first, last) = self.points[index : index + 2], span * self.slopes[index : index + 2]
        bend = (1 - share) * (first - (end - start)) - share * (last - (end - start))
        return level.alpha * (start.lerp(end, share) + share * (1 - share) * bend)


class Fitter:
    def __init__(self, network: NetworkCall, ode: ProbabilityFlowScheduler, paths: Paths, fitted: int) -> None:
        """The first `fitted` paths may be fitted. The rest only check."""
        self._network, self._ode, self._paths, self._fitted = network, ode, paths, fitted
        self.colours = spectral.principal_colours(paths.images[:fitted])
        self._basis = spectral.Basis.of(self.colours, *paths.noise.shape[2:])
        self._places = spectral.coarse_places(self._basis.analyse(paths.images[:fitted]))

    def fit(self, grid: Tensor, count: int) -> tuple[list[Update], Tensor]:
        """Sample the first `count` noises, fitting each update to the sampler's own states as it goes."""
        ode, basis, paths = self._ode, self._basis, self._paths
        ode.set_timesteps(timesteps=grid)
        state, updates = paths.noise[:count], []
        estimates: list[Tensor] = []
        rounding: list[float] = []
        output_kind = "epsilon" if ode.is_variance_exploding else ode.config.prediction_type  # a score is ε / σ̄
        for timestep, following in zip(ode.timesteps, [*ode.timesteps[1:], None], strict=True):
            output = self._network(ode.scale_model_input(state, timestep), timestep, None)
            estimates = [basis.analyse(ode.estimate_clean(output, timestep, state)), *estimates][: spectral.HISTORY]
            gain = process.clean_weights(output_kind, ode.level_at(timestep))[1]
            rounding = [_HALF_PRECISION_NOISE * float(gain), *rounding][: spectral.HISTORY]
            target = paths.images if following is None else paths.state_at(ode.level_at(following))
            terms, used = [basis.analyse(state), *estimates], min(count, self._fitted)
            known = [term[:used] for term in terms], basis.analyse(target[:used])
            updates.append(spectral.fit_update(*known, torch.tensor([0, *rounding]), basis.bands, self._places))
            state = basis.synthesise(updates[-1](terms, basis.bands))
        return updates, state

    def search_grid(self, steps: int, count: int, trials: int) -> Tensor:
        """The best of `trials` grids, each judged by fitting it to the first `count` noises."""
        highest = float(self._paths.sigma_bars[0])
        errors: dict[tuple[int, ...], float] = {}

        def grid_of(shape: list[float]) -> Tensor:
            return grids.warped_timesteps(steps, min(shape[0], highest), *shape[1:], sigma_bars=self._ode.sigma_bars)

        def error_of(shape: list[float]) -> float:
            key = tuple(grid_of(shape).tolist())
            if key not in errors and len(errors) < trials:
                errors[key] = pixel_error(self.fit(torch.tensor(key), count)[1], self._paths.images[:count])
            return errors.get(key, float("inf"))

        # A fitted update can start lower and stop higher than a fixed solver.
        scale = steps / 5
        start = [min(highest, 24 * scale**1.1), 0.4 / scale**1.9, min(0.5, 0.5 / scale**0.45)]
        return grid_of(_pattern_search(error_of, start) if trials > 1 else start)


def _pattern_search(error_of: Callable[[list[float]], float], best: list[float]) -> list[float]:
    """Scale one parameter at a time for as long as that helps, then again with smaller factors."""
    for refinement in (1, 0.5, 0.25):
        for axis, move in enumerate(_FIRST_MOVES):
            for factor in (move**refinement, move**-refinement):
                before = best
                while error_of(best) > error_of(moved := [*best[:axis], best[axis] * factor, *best[axis + 1 :]]):
                    best = moved
                if best is not before:
                    break
    return best
