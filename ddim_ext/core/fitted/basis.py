"""The frequencies and colours that a fitted update works in."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

RINGS, SECTORS = 16, 3
BANDS = RINGS * SECTORS
_AXIS_ANGLE = math.pi / 12  # pictures have more energy this close to the horizontal and the vertical
# Gaussian widths in pixels: the blurs that part fine from middle from coarse, and each scale's neighbourhood.
_SCALE_BLURS = (0.8, 2.5)
_WINDOWS = (2.0, 5.0, 10.0)


@dataclass
class Basis:
    """A 2-D DCT over principal colours. Coefficients have shape (..., channels, height × width)."""

    colours: Tensor
    rows: Tensor
    columns: Tensor
    bands: Tensor
    """Each coefficient's ring and sector, as one number."""
    scales: Tensor
    """Smooth masks that sum to one, finest first."""
    row_windows: Tensor
    column_windows: Tensor

    @classmethod
    def of(cls, colours: Tensor, height: int, width: int) -> "Basis":
        down, across = torch.arange(height)[:, None] / height, torch.arange(width) / width
        radius, angle = torch.hypot(down, across).flatten(), torch.atan2(down, across).flatten()
        # Narrow rings at low frequencies, where the weights change fastest.
        rings = ((radius / radius.max().clamp(min=1e-9)) ** 0.6 * RINGS).long().clamp(max=RINGS - 1)
        sectors = (angle > _AXIS_ANGLE).long() + (angle > math.pi / 2 - _AXIS_ANGLE)
        blurred = torch.stack([_gaussian(radius, blur) for blur in (0, *_SCALE_BLURS)])
        scales = blurred - F.pad(blurred[1:], (0, 0, 0, 1))
        return cls(
            colours, _dct(height), _dct(width), rings * SECTORS + sectors, scales, *map(_windows, (height, width))
        )

    def planes(self, coefficients: Tensor) -> Tensor:
        """Pixels, still in the principal colours."""
        return self.rows.T @ (coefficients.unflatten(-1, (len(self.rows), -1)) @ self.columns)

    def images(self, planes: Tensor) -> Tensor:
        return (self.colours.T @ planes.flatten(2)).view_as(planes)

    def analyse(self, images: Tensor) -> Tensor:
        return self.colours @ (self.rows @ (images @ self.columns.T)).flatten(2)

    def local_means(self, planes: Tensor) -> Tensor:
        """Of planes with shape (batch, scale, any, height, width), each over its scale's window."""
        return self.row_windows[:, None] @ (planes.flatten(2, 3) @ self.column_windows).view_as(planes)


def _dct(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi / size * (index + 0.5) * index[:, None]), dim=1).float()


def _gaussian(frequency: Tensor, width: float) -> Tensor:
    gain = torch.exp(-0.5 * (math.pi * frequency * width) ** 2)
    return gain.where(gain > 1e-8, 0)  # a CPU is slow on the subnormal numbers that the tail would make


def _windows(size: int) -> Tensor:
    """For each scale, the symmetric matrix of a blur that mirrors at the edges."""
    dct = _dct(size)
    return torch.stack([dct.T * _gaussian(torch.arange(size) / size, width) @ dct for width in _WINDOWS])


def principal_colours(images: Tensor) -> Tensor:
    """An orthonormal matrix whose rows decorrelate the channels. The last is the strongest."""
    return torch.linalg.eigh(torch.atleast_2d(images.transpose(0, 1).flatten(1).cov()))[1].T.contiguous()
