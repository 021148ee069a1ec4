"""The frequencies and colours that a fitted update works in, for samples of any rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

RINGS, SECTORS = 16, 3
BANDS = RINGS * SECTORS
MAX_CHANNELS = 256
_LONGEST_MATRIX = 2048
_AXIS_ANGLE = math.pi / 12  # pictures have more energy this close to the horizontal and the vertical
# Gaussian widths in pixels: the blurs that part fine from middle from coarse, and each scale's neighbourhood.
_SCALE_BLURS = (0.8, 2.5)
_WINDOWS = (2.0, 5.0, 10.0)


def has_channels_last(shape: Sequence[int]) -> bool:
    """Actions, packed tokens and plain vectors do. Pictures, videos and sounds have their channels first."""
    return 1 <= len(shape) <= 2 and shape[-1] <= MAX_CHANNELS


def channels_and_sides(shape: Sequence[int]) -> tuple[int, Sequence[int]]:
    if has_channels_last(shape):
        return shape[-1], shape[:-1] or [1]
    return (shape[0], shape[1:]) if len(shape) > 1 else (1, shape or [1])


def as_planes(samples: Tensor) -> Tensor:
    """With shape (batch, channels, positions)."""
    channels = channels_and_sides(samples.shape[1:])[0]
    if has_channels_last(samples.shape[1:]):
        return samples.reshape(samples.shape[0], -1, channels).mT
    return samples.reshape(samples.shape[0], channels, -1)


@dataclass
class Axis:
    """An orthonormal transform along one side: a DCT or, where its matrix would be too large, Hartley's."""

    size: int
    stride: int
    matrix: Tensor | None
    windows: Tensor
    """For each scale, the symmetric matrix of a blur, or with no `matrix` its gains."""

    @classmethod
    def of(cls, size: int, stride: int) -> Axis:
        gains = torch.stack([_gaussian(_frequencies(size), width) for width in _WINDOWS])
        if size > _LONGEST_MATRIX:
            return cls(size, stride, None, gains)
        index = torch.arange(size, dtype=torch.float64)
        dct = F.normalize(torch.cos(math.pi / size * (index + 0.5) * index[:, None]), dim=1).float()
        return cls(size, stride, dct, dct.T * gains[:, None] @ dct)

    def transform(self, values: Tensor, inverse: bool = False) -> Tensor:
        lines = values.reshape(-1, self.size, self.stride)
        if self.matrix is None:
            spectrum = torch.fft.fft(lines, dim=1, norm="ortho")
            return (spectrum.real - spectrum.imag).reshape(values.shape)
        matrix = self.matrix.T if inverse else self.matrix
        return (lines[..., 0] @ matrix.T if self.stride == 1 else matrix @ lines).view(values.shape)

    def blur(self, values: Tensor) -> Tensor:
        """Of values with shape (batch, scale, any, positions), each by its scale's window."""
        lines = values.reshape(*values.shape[:2], -1, self.size, self.stride)
        if self.matrix is None:
            return self.transform(self.transform(lines) * self.windows[:, None, :, None]).view(values.shape)
        return (lines[..., 0] @ self.windows if self.stride == 1 else self.windows[:, None] @ lines).view(values.shape)


@dataclass
class Basis:
    """Frequencies over principal colours. Coefficients and planes have shape (..., channels, positions)."""

    shape: tuple[int, ...]
    colours: Tensor
    axes: tuple[Axis, ...]
    bands: Tensor
    """Each coefficient's ring and sector, as one number."""
    scales: Tensor
    """Smooth masks that sum to one, finest first."""

    @classmethod
    def of(cls, colours: Tensor, shape: Sequence[int], fitted_shape: Sequence[int] | None = None) -> Basis:
        """Bands hold the same frequencies, in cycles a pixel, as they do at `fitted_shape`."""
        sides = channels_and_sides(shape)[1]
        radius, angle = _polar_frequencies(sides)
        highest = _polar_frequencies(channels_and_sides(fitted_shape)[1])[0].max() if fitted_shape else radius.max()
        # Narrow rings at low frequencies, where the weights change fastest.
        rings = ((radius / highest.clamp(min=1e-9)) ** 0.6 * RINGS).long().clamp(max=RINGS - 1)
        sectors = (angle > _AXIS_ANGLE).long() + (angle > math.pi / 2 - _AXIS_ANGLE)
        blurred = torch.stack([_gaussian(radius, blur) for blur in (0, *_SCALE_BLURS)])
        axes = tuple(Axis.of(size, math.prod(sides[index + 1 :])) for index, size in enumerate(sides))
        return cls(
            tuple(shape), colours, axes[::-1], rings * SECTORS + sectors, blurred - F.pad(blurred[1:], (0, 0, 0, 1))
        )

    def analyse(self, samples: Tensor) -> Tensor:
        planes = as_planes(samples)
        for axis in self.axes:
            planes = axis.transform(planes)
        return self.colours @ planes

    def planes(self, coefficients: Tensor) -> Tensor:
        """Pixels, still in the principal colours."""
        for axis in self.axes:
            coefficients = axis.transform(coefficients, inverse=True)
        return coefficients

    def samples(self, planes: Tensor) -> Tensor:
        mixed = planes.mT @ self.colours if has_channels_last(self.shape) else self.colours.T @ planes
        return mixed.reshape(planes.shape[0], *self.shape)

    def local_means(self, planes: Tensor) -> Tensor:
        """Of planes with shape (batch, scale, any, positions), each over its scale's window."""
        for axis in self.axes:
            planes = axis.blur(planes)
        return planes


def _frequencies(size: int) -> Tensor:
    """In half-cycles a pixel."""
    index = torch.arange(size)
    return index / size if size <= _LONGEST_MATRIX else 2 * index.minimum(size - index) / size


def _polar_frequencies(sides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each coefficient's frequency, and its angle to the first side: a picture's height, or a video's time."""
    first, *others = (each.flatten() for each in torch.meshgrid(*map(_frequencies, sides), indexing="ij"))
    across = reduce(torch.hypot, others, torch.zeros_like(first))
    return torch.hypot(first, across), torch.atan2(first, across) if others else across


def _gaussian(frequency: Tensor, width: float) -> Tensor:
    gain = torch.exp(-0.5 * (math.pi * frequency * width) ** 2)
    return gain.where(gain > 1e-8, 0)  # a CPU is slow on the subnormal numbers that the tail would make


def principal_colours(samples: Tensor) -> Tensor:
    """An orthonormal matrix whose rows decorrelate the channels. The last is the strongest."""
    return torch.linalg.eigh(torch.atleast_2d(as_planes(samples).transpose(0, 1).flatten(1).cov()))[1].T.contiguous()
