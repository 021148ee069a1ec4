"""A correction to the few coefficients that hold an image's layout.

Layout is not stationary (sky is above, objects are central), and later calls amplify its errors most.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_PLACES = 48
_ANCHORS, _ANCHOR_PLACES = 48, 16
_LINEAR_SHARE = 0.3  # of the kernel, beside the Gaussian part's 1
_RIDGES = (0.03, 0.1, 0.3, 1, 3, 10)


@dataclass
class Layout:
    """Adds `offset` at `places`, and `mixing` of the newest estimate there and of its nearness to `anchors`."""

    places: Tensor
    offset: Tensor
    mixing: Tensor | None = None
    anchors: Tensor | None = None
    reach: Tensor | None = None

    def __call__(self, coefficients: Tensor, estimate: Tensor) -> Tensor:
        change = self.offset.expand(estimate.shape[0], -1)
        if self.mixing is not None:
            change = change + self.features(estimate) @ self.mixing.to(change.dtype)
        return _added(coefficients, self.places, change)

    def features(self, estimate: Tensor) -> Tensor:
        coarse = estimate.flatten(1)[:, self.places]
        if self.anchors is None or self.reach is None:
            return coarse
        return torch.cat([coarse, _nearness(coarse, self.anchors, self.reach)], dim=1)


def _added(coefficients: Tensor, places: Tensor, change: Tensor) -> Tensor:
    return coefficients.flatten(1).index_add(1, places, change.to(coefficients.dtype)).view_as(coefficients)


def _nearness(coarse: Tensor, anchors: Tensor, reach: Tensor) -> Tensor:
    """A Gaussian kernel, which fades to nothing for an image unlike any that was fitted."""
    return (coarse[:, None, : anchors.shape[1]] / reach - anchors).square().sum(-1).neg().exp()


def coarse_places(coefficients: Tensor) -> Tensor:
    """The flat positions of the coefficients with the most energy, strongest first."""
    energy = coefficients.flatten(1).square().mean(0)
    return energy.topk(min(_PLACES, len(energy))).indices


def fit_layout(
    coefficients: Tensor, estimate: Tensor, target: Tensor, weights: Tensor, places: Tensor
) -> tuple[Layout | None, Tensor]:
    """Kernel ridge regression, if it helps images left out of its fit, and what it gives each when left out."""
    coarse, residual = (each.flatten(1)[:, places] for each in (estimate, target - coefficients))
    reach = (2 * coarse[:, :_ANCHOR_PLACES].var(0).sum() + 1e-12).sqrt()
    anchors = (coarse[:_ANCHORS, :_ANCHOR_PLACES] / reach).half()
    layout = Layout(places, residual[0], None, anchors, reach)
    features, residual = layout.features(estimate).double(), residual.double()

    # Nyström's approximation: under this change of basis, a plain ridge is the kernel's own penalty.
    values, vectors = torch.linalg.eigh(_nearness(anchors.double(), anchors, torch.ones(())))
    linear = (_LINEAR_SHARE / (coarse.var(0).sum() + 1e-12)).sqrt() * torch.eye(len(places))
    whitening = torch.block_diag(linear.double(), vectors / (values + 1e-3).sqrt())
    centre = weights @ features / len(weights)
    inputs = torch.cat([(features - centre) @ whitening, torch.ones(len(features), 1)], dim=1)

    best, lowest = None, (weights @ residual.square()).sum()
    for ridge in _RIDGES:
        weighted = inputs.T * weights
        solved = torch.linalg.solve(weighted @ inputs + ridge * torch.eye(len(weighted)), weighted)
        left_out = (residual - inputs @ (solved @ residual)) / (1 - (inputs * solved.T).sum(1, keepdim=True))
        if (error := (weights @ left_out.square()).sum()) < lowest:
            best, lowest = (solved @ residual, left_out), error
    if best is None:
        return None, coefficients
    solution, left_out = best
    # The mixing is a small correction and most of the file, so it is kept in half precision.
    layout.mixing = (whitening @ solution[:-1]).half()
    layout.offset = (solution[-1] - centre @ layout.mixing.double()).float()
    return layout, _added(coefficients, places, residual - left_out)
