"""Distances between images, and between sets of features."""

import torch
from torch import Tensor

_CONVERGED_SHARE = 0.25  # trained models are near 0.02
_NEGLIGIBLE_ERROR = 1 / 255
_NEIGHBOURS = 3
_BLOCK = 1000  # rows of a pairwise matrix held at once


def image_errors(images: Tensor, targets: Tensor) -> Tensor:
    """Each image's RMSE."""
    return (images - targets).flatten(1).square().mean(1).sqrt()


def pixel_error(images: Tensor, targets: Tensor) -> float:
    return image_errors(images, targets).mean().item()


def require_converged(accurate: Tensor, coarse: Tensor) -> None:
    """Refuse a reference that a coarser solve of its first noises does not confirm."""
    if not accurate.isfinite().all():
        raise ValueError("the network gave values that are not finite; check its weights and precision")
    # The median, because a few paths pass near the border between two modes, and may end in either.
    gap, spread = image_errors(coarse, accurate[: len(coarse)]).median(), accurate.std(correction=0)
    if not gap <= _CONVERGED_SHARE * spread + _NEGLIGIBLE_ERROR:
        raise ValueError(
            f"this model's ODE does not converge: two accurate solves differ by {gap:.2g}, in samples whose spread is "
            f"{spread:.2g}, so there is no reference to measure against. Check prediction_type and the noise schedule"
        )


def mean_with_error(values: Tensor) -> tuple[float, float | None]:
    """The mean and its standard error, which one value does not give."""
    return values.mean().item(), standard_error(values)


def standard_error(influences: Tensor, count: int | None = None) -> float | None:
    """Of a figure that is, to first order, a mean over `count` samples, of which these are some or all."""
    return influences.std().item() / (count or len(influences)) ** 0.5 if len(influences) > 1 else None


def sharpness(images: Tensor, targets: Tensor) -> tuple[float, float | None]:
    """The squared differences between neighbouring pixels, over the targets', and its standard error.

    Below 1 is blur; above it, grain.
    """
    ours, theirs = (
        x.diff(dim=-1).square().flatten(1).mean(1) + x.diff(dim=-2).square().flatten(1).mean(1)
        for x in (images, targets)
    )
    ratio = ours.mean() / theirs.mean()
    return ratio.item(), standard_error((ours - ratio * theirs) / theirs.mean())


def mean_and_covariance(count: int, total: Tensor, outer_total: Tensor) -> tuple[Tensor, Tensor]:
    """From the running sums of x and of x xᵀ."""
    mean = total / count
    return mean, outer_total.addr(mean, mean, alpha=-count).div_(count - 1)


def frechet_distance(
    mean_a: Tensor, covariance_a: Tensor, mean_b: Tensor, covariance_b: Tensor, some_of_a: Tensor
) -> tuple[float, Tensor]:
    """The distance, and each sample's influence on it.

    With Σ = R Rᵀ, Tr (Σ₁ Σ₂)^½ is the sum of the singular values of R₁ᵀ R₂: real even when Σ is singular.
    """
    root = _root(covariance_a)
    directions, overlaps, _ = torch.linalg.svd(root.T @ _root(covariance_b), full_matrices=False)
    distance = (mean_a - mean_b).square().sum() + covariance_a.trace() + covariance_b.trace() - 2 * overlaps.sum()

    centred = some_of_a.double() - mean_a
    whitened = centred @ (root / root.square().sum(0)) @ directions
    influence = 2 * centred @ (mean_a - mean_b) + centred.square().sum(1) - whitened.square() @ overlaps
    return max(0.0, round(distance.item(), 6)), influence


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    kept = values > values[-1] * 1e-13  # the rest are rounding error
    return vectors[:, kept] * values[kept].sqrt()


def kernel_distance(samples: Tensor, reference: Tensor) -> tuple[float, float]:
    """KID (Bińkowski et al., arXiv 1801.01401) over all pairs, and its standard error."""
    return sum_of_shares(*kernel_shares(samples, reference))


def sum_of_shares(first: Tensor, second: Tensor) -> tuple[float, float]:
    """A U-statistic of two sets and its standard error, from each image's share."""
    variance = 4 * (first.var() / len(first) + second.var() / len(second))
    return (first.mean() + second.mean()).item(), variance.sqrt().item()


def kernel_shares(samples: Tensor, reference: Tensor) -> list[Tensor]:
    """Each sample's share of KID, and each reference image's."""
    samples, reference = samples.double(), reference.double()

    def mean_kernel(rows: Tensor, columns: Tensor, same: bool) -> Tensor:
        sums = torch.cat([((block @ columns.T / rows.shape[1] + 1) ** 3).sum(1) for block in rows.split(_BLOCK)])
        if same:
            sums -= (rows.square().mean(1) + 1) ** 3
        return sums / (len(columns) - same)

    return [mean_kernel(a, a, True) - mean_kernel(a, b, False) for a, b in ((samples, reference), (reference, samples))]


def coverage(points: Tensor, manifold: Tensor) -> float:
    """The share of `points` within the third-neighbour ball of some `manifold` point (arXiv 1904.06991).

    Samples on the reference give precision; the reference on the samples gives recall.
    """
    rank = min(_NEIGHBOURS + 1, len(manifold))
    radii = torch.cat([torch.cdist(block, manifold).kthvalue(rank).values for block in manifold.split(_BLOCK)])
    inside = torch.cat([(torch.cdist(block, manifold) <= radii).any(1) for block in points.split(_BLOCK)])
    return inside.double().mean().item()
