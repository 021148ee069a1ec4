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
_FOLDS = 4
_CLEAR_GAIN = 0.98  # a few dozen noises cannot tell closer errors apart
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

    def fit(self, grid: Tensor) -> tuple[list[Update], Tensor]:
        """The updates, each fitted to the sampler's own states as it goes, and the images of every noise."""
        updates = []

        def advance(terms: list[Tensor], target: Tensor, rounding: Tensor) -> Tensor:
            updates.append(self._fit_on(slice(self._fitted), terms, target, rounding))
            return updates[-1](terms, self._basis.bands)

        return updates, self._sample(grid, len(self._paths.noise), advance)

    def _cross_validated_error(self, grid: Tensor, count: int) -> float:
        """Each noise moves by updates fitted to the others. Its own would flatter long steps at high noise."""
        folds = torch.arange(count) % _FOLDS

        def advance(terms: list[Tensor], target: Tensor, rounding: Tensor) -> Tensor:
            following = torch.empty_like(target)
            for fold in range(_FOLDS):
                update = self._fit_on(folds != fold, terms, target, rounding)
                following[folds == fold] = update([term[folds == fold] for term in terms], self._basis.bands)
            return following

        return pixel_error(self._sample(grid, count, advance), self._paths.images[:count])

    def _fit_on(self, chosen: Tensor | slice, terms: list[Tensor], target: Tensor, rounding: Tensor) -> Update:
        known = [term[chosen] for term in terms]
        return spectral.fit_update(known, target[chosen], rounding, self._basis.bands, self._places)

    def _sample(self, grid: Tensor, count: int, advance: Callable[[list[Tensor], Tensor, Tensor], Tensor]) -> Tensor:
        """Take the first `count` noises over `grid`. `advance` sees each step's terms and the path's next state."""
        ode, basis, paths = self._ode, self._basis, self._paths
        ode.set_timesteps(timesteps=grid)
        output_kind = "epsilon" if ode.is_variance_exploding else ode.config.prediction_type  # a score is ε / σ̄
        state = paths.noise[:count]
        estimates: list[Tensor] = []
        rounding: list[float] = []
        for timestep, following in zip(ode.timesteps, [*ode.timesteps[1:], None], strict=True):
            output = self._network(ode.scale_model_input(state, timestep), timestep, None)
            estimates = [basis.analyse(ode.estimate_clean(output, timestep, state)), *estimates][: spectral.HISTORY]
            gain = process.clean_weights(output_kind, ode.level_at(timestep))[1]
            rounding = [_HALF_PRECISION_NOISE * float(gain), *rounding][: spectral.HISTORY]
            target = paths.images if following is None else paths.state_at(ode.level_at(following))
            terms = [basis.analyse(state), *estimates]
            state = basis.synthesise(advance(terms, basis.analyse(target[:count]), torch.tensor([0, *rounding])))
        return state

    def search_grid(self, steps: int, count: int, trials: int) -> Tensor:
        """The best of `trials` grids, each judged on the first `count` noises."""
        highest = float(self._paths.sigma_bars[0])
        errors: dict[tuple[int, ...], float] = {}

        def grid_of(shape: list[float]) -> Tensor:
            return grids.warped_timesteps(steps, min(shape[0], highest), *shape[1:], sigma_bars=self._ode.sigma_bars)

        def error_of(shape: list[float]) -> float:
            key = tuple(grid_of(shape).tolist())
            if key not in errors and len(errors) < trials:
                errors[key] = self._cross_validated_error(torch.tensor(key), count)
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
                while _CLEAR_GAIN * error_of(best) > error_of(
                    moved := [*best[:axis], best[axis] * factor, *best[axis + 1 :]]
                ):
                    best = moved
                if best is not before:
                    break
    return best
