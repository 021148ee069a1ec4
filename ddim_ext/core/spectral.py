"""A sampler's linear update with weights that differ by frequency and colour, and their least-squares fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BANDS = 16
HISTORY = 5  # estimates of x₀ that an update weighs
_COARSE = 48  # coefficients that also mix with each other
_POOLING = 10  # samples' worth of the all-band fit that each band starts with
_COARSE_RIDGES = (0.1, 0.3, 1, 3, 10)


@dataclass
class Basis:
    """A 2-D DCT over principal colours. Coefficients have shape (batch, channels, height × width)."""

    colours: Tensor
    rows: Tensor
    columns: Tensor
    bands: Tensor

    @classmethod
    def of(cls, colours: Tensor, height: int, width: int) -> "Basis":
        radius = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width).flatten()
        # Narrow bands at low frequencies, where the weights change fastest.
        bands = ((radius / radius.max().clamp(min=1e-9)) ** 0.6 * BANDS).long().clamp(max=BANDS - 1)
        return cls(colours, _dct(height), _dct(width), bands)

    def beside(self, sample: Tensor) -> "Basis":
        return Basis(
            self.colours.to(sample), self.rows.to(sample), self.columns.to(sample), self.bands.to(sample.device)
        )

    def analyse(self, images: Tensor) -> Tensor:
        return self.colours @ (self.rows @ images @ self.columns.T).flatten(2)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        planes = (self.colours.T @ coefficients).unflatten(2, (len(self.rows), len(self.columns)))
        return self.rows.T @ planes @ self.columns


def _dct(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi / size * (index + 0.5) * index[:, None]), dim=1).float()


def principal_colours(images: Tensor) -> Tensor:
    """An orthonormal matrix whose rows decorrelate the channels."""
    return torch.linalg.eigh(torch.atleast_2d(images.transpose(0, 1).flatten(1).cov()))[1].T.contiguous()


def coarse_places(coefficients: Tensor) -> Tensor:
    """The flat positions of the coefficients with the most energy: an image's layout."""
    energy = coefficients.flatten(1).square().mean(0)
    return energy.topk(min(_COARSE, len(energy))).indices


@dataclass
class Update:
    """`gains` (term, channel, band) weigh the state and the latest estimates, newest first.

    The layout is not stationary (sky is above, objects are central), so at the `places` that hold it
    the newest estimate also adds `mixing` of itself, and `offset`.
    """

    gains: Tensor
    places: Tensor | None = None
    offset: Tensor | None = None
    mixing: Tensor | None = None

    def beside(self, sample: Tensor) -> "Update":
        places = None if self.places is None else self.places.to(sample.device)
        offset, mixing = (None if each is None else each.to(sample) for each in (self.offset, self.mixing))
        return Update(self.gains.to(sample), places, offset, mixing)

    def __call__(self, terms: Sequence[Tensor], bands: Tensor) -> Tensor:
        result = (torch.stack(list(terms[: len(self.gains)]), dim=1) * self.gains[..., bands]).sum(1)
        if self.places is None or self.offset is None:
            return result
        layout = self.offset.expand(len(result), -1)
        if self.mixing is not None:
            layout = layout + terms[1].flatten(1)[:, self.places] @ self.mixing.to(result.dtype)
        return result.flatten(1).index_add(1, self.places, layout).view_as(result)


def fit_update(terms: Sequence[Tensor], target: Tensor, rounding: Tensor, bands: Tensor, places: Tensor) -> Update:
    """The update that takes `terms` nearest to `target`, in the mean over images of each one's RMSE.

    `rounding` is the noise that half precision would add to each term, which the fit must not amplify.
    """
    weights = torch.ones(len(target), dtype=torch.float64)
    for _ in range(3):  # reweighting, so that the few paths that change course do not blur all the others
        update = Update(_fit_gains([*terms, target], weights, rounding, bands).float())
        residual = (target - update(terms, bands)).flatten(1).double()
        weights = residual.square().mean(1).clamp(min=1e-20).rsqrt()
        weights /= weights.mean()
    offset, mixing = _fit_layout(terms[1].flatten(1)[:, places].double(), residual[:, places], weights)
    # The mixing is a small correction and most of the file, so it is kept in half precision.
    return Update(update.gains, places, offset.float(), None if mixing is None else mixing.half())


def _fit_gains(columns: Sequence[Tensor], weights: Tensor, rounding: Tensor, bands: Tensor) -> Tensor:
    size, channels = len(columns), columns[0].shape[1]
    gram = torch.zeros(channels, BANDS, size, size, dtype=torch.float64)
    for channel in range(channels):
        values = torch.stack([column[:, channel] for column in columns], dim=-1).double().transpose(0, 1)
        gram[channel].index_add_(0, bands, values.mT @ (values * weights[:, None]))
    counts = (bands.bincount(minlength=BANDS) * len(weights)).clamp(min=1)[:, None, None]
    left, right = gram[..., :-1, :-1] + counts * rounding.double().square().diag(), gram[..., :-1, -1:]
    left = left + 1e-9 * (left.diagonal(dim1=-2, dim2=-1) + 1e-12).diag_embed()
    shared = torch.linalg.solve(left.sum((0, 1)), right.sum((0, 1)))
    prior = _POOLING * left / counts
    return torch.linalg.solve(left + prior, right + prior @ shared)[..., 0].permute(2, 0, 1)


def _fit_layout(inputs: Tensor, residual: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """Ridge regression. The mixing is kept only where it clearly helps on images left out of its fit."""
    count, root = len(inputs), weights.sqrt()[:, None]
    centre, offset = weights @ inputs / count, weights @ residual / count
    inputs, residual = (inputs - centre) * root, (residual - offset) * root
    gram = inputs.T @ inputs
    best, lowest = None, 0.95 * residual.square().sum() * (count / max(1, count - 1)) ** 2
    for ridge in _COARSE_RIDGES:
        solved = torch.linalg.solve(gram + (ridge * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram)), inputs.T)
        leverage = (inputs * solved.T).sum(1, keepdim=True) + weights[:, None] / count
        left_out = ((residual - inputs @ solved @ residual) / (1 - leverage)).square().sum()
        if left_out < lowest:
            best, lowest = solved @ residual, left_out
    if best is not None:
        return offset - centre @ best, best
    # Shrunk by the share of it that chance would explain.
    chance = residual.square().sum() / count**2
    return offset * (1 - chance / offset.square().sum().clamp(min=1e-30)).clamp(min=0), None
