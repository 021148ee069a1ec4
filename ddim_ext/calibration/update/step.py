"""One step of a calibrated sampler: weights by band, then corrections to layout and detail."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_ext.calibration.update.bands import fit_bands, weigh_bands
from ddim_ext.calibration.update.basis import Basis
from ddim_ext.calibration.update.detail import Detail, fit_detail
from ddim_ext.calibration.update.layout import Layout, fit_layout
from ddim_ext.core import process
from ddim_ext.core.process import Level

HISTORY = 5  # estimates of x₀ that an update weighs


@dataclass
class Update:
    gains: Tensor
    layout: Layout | None = None
    detail: Detail | None = None

    def __call__(self, terms: Tensor, basis: Basis) -> Tensor:
        """The next state. `terms` stacks the coefficients of the state and of the estimates, newest first."""
        result = weigh_bands(self.gains, terms, basis.bands)
        return self.finish(result if self.layout is None else self.layout(result, terms[:, 1]), terms, basis)

    def blended(self, solver_row: Tensor, share: float) -> Update:
        """This `share` of the update, and the rest a solver's. The layout is left out: it holds for one size only."""
        row = F.pad(solver_row.float(), (0, len(self.gains) - len(solver_row)))[:, None, None]
        detail = self.detail and replace(self.detail, weights=self.detail.weights * share)
        return Update(share * self.gains + (1 - share) * row, None, detail)

    def finish(self, result: Tensor, terms: Tensor, basis: Basis) -> Tensor:
        planes = basis.planes(result)
        if self.detail is not None:
            planes = planes + self.detail(_detail_terms(terms, result), basis)
        return basis.samples(planes)


def _detail_terms(terms: Tensor, result: Tensor) -> Tensor:
    return torch.cat([terms[:, :4], result[:, None]], dim=1)


def fit_update(
    terms: Tensor, target: Tensor, start: Level, end: Level, basis: Basis, places: Tensor
) -> tuple[Update, Tensor]:
    """The update from level `start` to `target` at level `end`, and the states that it gives these images.

    Each image's layout is corrected as if it were new, so that the next step is fitted to errors that are real.
    """
    gains, weights = fit_bands(terms, target, basis.bands)
    layout, result = fit_layout(weigh_bands(gains, terms, basis.bands), terms[:, 1], target, weights, places)
    known = _detail_terms(terms, result)
    update = Update(
        gains, layout, fit_detail(_signals(known.shape[1], start, end), known, target - result, weights, basis)
    )
    chunks = zip(result.split(16), terms.split(16), strict=True)
    return update, torch.cat([update.finish(*chunk, basis) for chunk in chunks])


def _signals(count: int, start: Level, end: Level) -> Tensor:
    """The estimate, its noise, its last changes, and what the step so far adds to DDIM's."""
    state, *estimates, result = torch.eye(count)
    ddim = process.posterior(start, end, eta=0)
    changes = [newer - older for newer, older in pairwise(estimates)]
    beyond = result - ddim.noisy_weight * state - ddim.clean_weight * estimates[0]
    return torch.stack([estimates[0], state - start.alpha * estimates[0], *changes, beyond]).float()
