"""The updates that follow accurate paths over a grid."""

from collections.abc import Callable

import torch
from torch import Tensor

from ddim_ext.calibration.paths import Paths
from ddim_ext.calibration.plan import SpectralPlan
from ddim_ext.calibration.update.bands import fit_bands, weigh_bands
from ddim_ext.calibration.update.basis import Basis, principal_colours
from ddim_ext.calibration.update.layout import coarse_places
from ddim_ext.calibration.update.step import Update, fit_update
from ddim_ext.core.clipping import Clipping
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.families import Family
from ddim_ext.core.metrics import image_errors
from ddim_ext.core.plans import sample
from ddim_ext.core.process import Level

# From a step's terms, the path's next state and the step's two levels, to the sampler's next state.
type Advance = Callable[[Tensor, Tensor, Level, Level], Tensor]


class _FittingPlan(SpectralPlan):
    def __init__(
        self, family: Family, grid: Tensor, clipping: Clipping, basis: Basis, paths: Paths, advance: Advance
    ) -> None:
        super().__init__(family, grid, clipping)
        self._basis, self._paths, self._advance = basis, paths, advance

    def _basis_for(self, samples: Tensor) -> Basis:
        return self._basis

    def _next_state(self, index: int, terms: Tensor, basis: Basis) -> Tensor:
        sigma_bars = torch.cat([self.sigma_bars, torch.zeros(1)])[index : index + 2]
        start, end = map(Level.variance_preserving, sigma_bars)
        return self._advance(terms, basis.analyse(end.alpha * self._paths.point_at(float(sigma_bars[1]))), start, end)


class Fitter:
    def __init__(
        self, network: NetworkCall, family: Family, clipping: Clipping, paths: Paths, fitted: int, rounding: float
    ) -> None:
        """The first `fitted` paths may be fitted, and the rest only check.

        Noise of size `rounding` is added to the outputs that are fitted, so that no update amplifies it.
        """
        self._network, self._family, self._clipping = network, family, clipping
        self._paths, self._fitted, self._rounding = paths, fitted, rounding
        self.basis = Basis.of(principal_colours(paths.samples[:fitted]), paths.noise.shape[1:])
        coefficients = self.basis.analyse(paths.samples[:fitted])
        self.spectrum, self._places = coefficients.var(0), coarse_places(coefficients)

    def fit(self, grid: Tensor) -> tuple[list[Update], Tensor]:
        """The updates, each fitted to the sampler's own states as it goes, and the samples of every noise."""
        updates, fitted = [], self._fitted

        def advance(terms: Tensor, target: Tensor, start: Level, end: Level) -> Tensor:
            update, states = fit_update(terms[:fitted], target[:fitted], start, end, self.basis, self._places)
            updates.append(update)
            return torch.cat([states, update(terms[fitted:], self.basis)])

        return updates, self._sample(grid, advance)

    def trial_errors(self, grid: Tensor) -> Tensor:
        """The error of each noise, with too few weights to flatter a grid.

        Only the last step is fitted in full, because how low a grid must reach depends on its detail.
        """
        basis = self.basis

        def advance(terms: Tensor, target: Tensor, start: Level, end: Level) -> Tensor:
            if end.sigma == 0:
                return fit_update(terms, target, start, end, basis, self._places)[1]
            gains = fit_bands(terms, target, basis.bands)[0]
            return basis.samples(basis.planes(weigh_bands(gains, terms, basis.bands)))

        return image_errors(self._sample(grid, advance), self._paths.samples)

    def _sample(self, grid: Tensor, advance: Advance) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def rounded(samples: Tensor, timestep: Tensor) -> Tensor:
            output = self._network(samples, timestep, self._paths.indices).clone()
            output[: self._fitted] += self._rounding * torch.randn(output[: self._fitted].shape, generator=generator)
            return output

        plan = _FittingPlan(self._family, grid, self._clipping, self.basis, self._paths, advance)
        return sample(denoiser_of(rounded), plan, self._paths.noise)
