"""The updates that follow accurate paths over a grid."""

from collections.abc import Callable

import torch
from torch import Tensor

from ddim_ext.core.fitted.bands import fit_bands, weigh_bands
from ddim_ext.core.fitted.basis import Basis, principal_colours
from ddim_ext.core.fitted.layout import coarse_places
from ddim_ext.core.fitted.update import HISTORY, Update, fit_update
from ddim_ext.core.metrics import image_errors
from ddim_ext.core.process import Level
from ddim_ext.jobs.calibration.paths import Paths
from ddim_ext.sampling import NetworkCall
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

Advance = Callable[[Tensor, Tensor, Level, Level], Tensor]


class Fitter:
    def __init__(
        self, network: NetworkCall, ode: ProbabilityFlowScheduler, paths: Paths, fitted: int, rounding: float
    ) -> None:
        """The first `fitted` paths may be fitted, and the rest only check.

        Noise of size `rounding` is added to the outputs that are fitted, so that no update amplifies it.
        """
        self._network, self._ode, self._paths = network, ode, paths
        self._fitted, self._rounding = fitted, rounding
        self.colours = principal_colours(paths.images[:fitted])
        self._basis = Basis.of(self.colours, *paths.noise.shape[2:])
        self._places = coarse_places(self._basis.analyse(paths.images[:fitted]))

    def fit(self, grid: Tensor) -> tuple[list[Update], Tensor]:
        """The updates, each fitted to the sampler's own states as it goes, and the images of every noise."""
        updates, fitted = [], self._fitted

        def advance(terms: Tensor, target: Tensor, start: Level, end: Level) -> Tensor:
            update, states = fit_update(terms[:fitted], target[:fitted], start, end, self._basis, self._places)
            updates.append(update)
            return torch.cat([states, update(terms[fitted:], self._basis)])

        return updates, self._sample(grid, len(self._paths.noise), advance)

    def trial_errors(self, grid: Tensor, count: int) -> Tensor:
        """The error of each of the first `count` noises, with too few weights to flatter a grid.

        Only the last step is fitted in full, because how low a grid must reach depends on its detail.
        """
        basis = self._basis

        def advance(terms: Tensor, target: Tensor, start: Level, end: Level) -> Tensor:
            if end.sigma == 0:
                return fit_update(terms, target, start, end, basis, self._places)[1]
            gains = fit_bands(terms, target, basis.bands)[0]
            return basis.images(basis.planes(weigh_bands(gains, terms, basis.bands)))

        return image_errors(self._sample(grid, count, advance), self._paths.images[:count])

    def _sample(self, grid: Tensor, count: int, advance: Advance) -> Tensor:
        """Take the first `count` noises over `grid`. `advance` sees each step's terms and the path's next state."""
        ode, basis, paths = self._ode, self._basis, self._paths
        ode.set_timesteps(timesteps=grid)
        levels = [*map(ode.level_at, ode.timesteps), Level.from_sigma_bar(torch.zeros((), dtype=torch.float64))]
        state, generator = paths.noise[:count], torch.Generator().manual_seed(0)
        estimates: list[Tensor] = []
        for timestep, start, end in zip(ode.timesteps, levels, levels[1:], strict=False):
            output = self._network(ode.scale_model_input(state, timestep), timestep, None).clone()
            output[: self._fitted] += self._rounding * torch.randn(output[: self._fitted].shape, generator=generator)
            estimates = [basis.analyse(ode.estimate_clean(output, timestep, state)), *estimates][:HISTORY]
            target = paths.images if end is levels[-1] else paths.state_at(end)
            terms = torch.stack([basis.analyse(state), *estimates], dim=1)
            state = advance(terms, basis.analyse(target[:count]), start, end)
        return state
