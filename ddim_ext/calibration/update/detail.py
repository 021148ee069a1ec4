"""A correction whose weights follow the picture around each pixel.

Over a long step, texture keeps more of the noise than sky does. Weights by frequency alone must
average the two, which leaves grain in the sky and blur in the texture.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_ext.calibration.update.basis import Basis

_FLOOR = 0.1  # of a signal's mean energy, below which a neighbourhood counts as flat
_RIDGES = (0.003, 0.03, 0.3, 3, 1e6)
_CONTEXT_COLOURS = 4
_FOLDS = 4
_CLEAR_GAIN = 0.998
_FITTED_PIXELS = 2**16
_CHUNK_PIXELS = 2**14


@dataclass
class Detail:
    """Each signal at each scale gets a gain for each pixel and colour, linear in that pixel's context."""

    signals: Tensor
    """(signal, term): how the signals are made from the step's terms and its result so far."""
    floors: Tensor
    """(scale, signal)."""
    weights: Tensor
    """(scale, signal, channel, context)."""

    def __call__(self, terms: Tensor, basis: Basis) -> Tensor:
        """The change, as planes."""
        parts = self.parts(terms, basis)
        context = self.context(parts, basis)
        gains = self.weights.flatten(0, 2).to(context.dtype).expand(context.shape[0], -1, -1) @ context
        return gains.view_as(parts).mul_(parts).sum((1, 2))

    @property
    def _colours(self) -> int:
        """How many of the strongest colours are in the context: what its other features leave."""
        scales, signals, _, context = self.weights.shape
        return context - _other_features(scales, signals)

    def parts(self, terms: Tensor, basis: Basis) -> Tensor:
        """Planes of shape (batch, scale, signal, channel, position)."""
        signals = (self.signals @ terms.flatten(2)).unflatten(2, terms.shape[2:])
        return basis.planes(signals[:, None] * basis.scales[:, None, None])

    def context(self, parts: Tensor, basis: Basis) -> Tensor:
        """One, the first signal's local colour, and each signal's local energy and correlation with the next."""
        energies = basis.local_means(parts.square().sum(3)).clamp(min=0) + self.floors[..., None]
        products = basis.local_means((parts[:, :, :-1] * parts[:, :, 1:]).sum(3))
        correlations = products * (energies[:, :, :-1] * energies[:, :, 1:]).rsqrt()
        colour, levels = parts[:, -1, 0, -self._colours :], (energies / self.floors[..., None]).log()
        return torch.cat([torch.ones_like(colour[:, :1]), colour, levels.flatten(1, 2), correlations.flatten(1, 2)], 1)


def _other_features(scales: int, signals: int) -> int:
    return 1 + scales * (2 * signals - 1)


def fit_detail(signals: Tensor, terms: Tensor, residual: Tensor, weights: Tensor, basis: Basis) -> Detail | None:
    """A ridge regression for each scale and colour, if it helps images that are left out of its fit."""
    _, _, channels, pixels = terms.shape
    energies = (signals @ terms.flatten(2)).square_().view(len(terms), -1, channels, pixels).sum((0, 2))
    floors = _FLOOR * basis.scales.square() @ energies.T / (len(terms) * pixels) + 1e-16
    contexts = min(channels, _CONTEXT_COLOURS) + _other_features(*floors.shape)
    detail = Detail(signals, floors, torch.zeros(*floors.shape, channels, contexts))

    share, generator = min(1, _FITTED_PIXELS / (len(terms) * pixels)), torch.Generator().manual_seed(0)
    size = len(signals) * contexts + 1
    grams = torch.zeros(_FOLDS, len(basis.scales), channels, size, size, dtype=torch.float64)
    for gram, images in zip(grams, torch.arange(len(terms)).tensor_split(_FOLDS), strict=True):
        for chunk in images.split(max(1, 4 * _CHUNK_PIXELS // (pixels * max(4, channels)))):
            chosen = torch.randperm(pixels, generator=generator)[: max(1, round(share * pixels))]
            parts, roots = detail.parts(terms[chunk], basis), weights[chunk, None, None].float().sqrt()
            context = detail.context(parts, basis)[..., chosen] * roots
            for scale, (part, mask) in enumerate(zip(parts.unbind(1), basis.scales, strict=True)):
                inputs = (part[:, :, None, :, chosen] * context[:, None, :, None]).flatten(1, 2)
                wanted = basis.planes(residual[chunk] * mask)[..., chosen] * roots
                columns = torch.cat([inputs, wanted[:, None]], dim=1).permute(2, 1, 0, 3).flatten(2)
                gram[scale] += columns @ columns.mT

    whole, ridges = grams.sum(0), torch.tensor(_RIDGES, dtype=torch.float64)
    trials = _solve(whole - grams, ridges.view(-1, 1, 1, 1, 1))
    saved, best = (trials.mT @ (2 * grams[..., :-1, -1:] - grams[..., :-1, :-1] @ trials)).sum((1, 4, 5)).max(0)
    if not saved.sum() > (1 - _CLEAR_GAIN) * whole[..., -1, -1].sum():
        return None
    # A small correction and much of the file, so it is kept in half precision.
    detail.weights = (
        _solve(whole, ridges[best, None]).bfloat16().view(-1, channels, len(signals), contexts).transpose(1, 2)
    )
    return detail


def _solve(gram: Tensor, ridge: Tensor) -> Tensor:
    """The last column of `gram` is the target's."""
    left = gram[..., :-1, :-1]
    left = left + (ridge * left.diagonal(dim1=-2, dim2=-1) + 1e-30).diag_embed()
    return torch.linalg.solve(left, gram[..., :-1, -1:].expand(*left.shape[:-1], 1))
