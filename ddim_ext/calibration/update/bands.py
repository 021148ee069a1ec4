"""A solver's weights on its state and its estimates of x₀, made to differ by frequency and colour."""

import torch
from torch import Tensor

from ddim_ext.calibration.update.basis import BANDS

_POOLING = 10  # samples' worth of the all-band fit that each band starts with


def weigh_bands(gains: Tensor, terms: Tensor, bands: Tensor) -> Tensor:
    """`gains` are (term, channel, band), and `terms` (batch, term, channel, coefficient)."""
    return (terms[:, : len(gains)] * gains[..., bands]).sum(1)


def fit_bands(terms: Tensor, target: Tensor, bands: Tensor) -> tuple[Tensor, Tensor]:
    """The gains that take `terms` nearest to `target` in the mean of each image's RMSE, and each image's weight."""
    weights = torch.ones(len(target), dtype=torch.float64)
    for _ in range(3):  # reweighting, so that the few paths that change course do not blur all the others
        gains = _least_squares(torch.cat([terms, target[:, None]], dim=1), weights, bands).float()
        weights = (target - weigh_bands(gains, terms, bands)).double().square().mean((1, 2)).clamp(min=1e-20).rsqrt()
        weights /= weights.mean()
    return gains, weights


def _least_squares(columns: Tensor, weights: Tensor, bands: Tensor) -> Tensor:
    _, size, channels, _ = columns.shape
    gram = torch.zeros(channels, BANDS, size, size, dtype=torch.float64)
    for channel in range(channels):
        values = columns[:, :, channel].double().permute(2, 0, 1)
        gram[channel].index_add_(0, bands, values.mT @ (values * weights[:, None]))
    counts = (bands.bincount(minlength=BANDS) * len(weights)).clamp(min=1)[:, None, None]
    left, right = gram[..., :-1, :-1], gram[..., :-1, -1:]
    left = left + 1e-9 * (left.diagonal(dim1=-2, dim2=-1) + 1e-12).diag_embed()
    shared = torch.linalg.solve(left.sum((0, 1)), right.sum((0, 1)))
    prior = _POOLING * left / counts
    return torch.linalg.solve(left + prior, right + prior @ shared)[..., 0].permute(2, 0, 1)
