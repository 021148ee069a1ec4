"""Convolutions that multiply 8-bit integers, and take and give float32.

Each sample is scaled by its own largest value. So nothing is clipped, and it needs no data and no other sample.
"""

import torch
from torch import Tensor, nn

from ddim_ext.runtime.layers import spread_kernel
from ddim_ext.runtime.precision import largest_int8_weight

_LOWEST_SILU = -0.2785
_SILU_ZERO, _SIGNED_ZERO = 16, 128  # the byte that stands for zero
_WHOLE = 2.0**23  # from here up, a float32 is a whole number, and its lowest byte counts the units
_GEOMETRY = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups


def _rounded_keeping_sums(kernels: Tensor) -> Tensor:
    """Features are smooth, so the error in a kernel's sum counts most. The closest calls are rounded to mend it."""
    whole = kernels.flatten(2).round()
    errors = kernels.flatten(2) - whole
    excess = errors.sum(-1, keepdim=True).round_()
    for _ in range(2):  # hardly any sum is further off
        step = excess.sign()
        place = (errors * step).max(-1, keepdim=True).indices
        whole.scatter_add_(-1, place, step)
        errors.scatter_(-1, place, 0)
        excess -= step
    return whole.view_as(kernels)


class _Quantized(nn.Module):
    """A convolution that pads by one pixel, with a scale for the weights of each output channel."""

    def __init__(self, weight: Tensor, bias: Tensor | None, zero: int) -> None:
        super().__init__()
        weight, self.zero = weight.detach().float(), zero
        self.scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / (largest_int8_weight() - 0.01)
        whole = _rounded_keeping_sums(weight / self.scales[:, None, None, None])
        # oneDNN works out what a zero point adds on every call, at up to ten times the convolution's cost.
        self.offsets, self.no_zeros = -zero * self.scales * whole.sum((1, 2, 3)), torch.zeros(len(weight)).long()
        typical_input = [8, weight.shape[1], 18, 18]
        self.weight = torch.ops.onednn.qconv_prepack(whole.char(), self.scales, 1.0, 0, *_GEOMETRY, typical_input)
        self.bias = (torch.zeros(len(weight)) if bias is None else bias.detach().float())[:, None, None]
        # torch's kernels are fast only where every operand varies along the channels.
        self.rounding = torch.full((weight.shape[1], 1, 1), _WHOLE + zero)
        self.input_ones, self.output_ones = torch.ones_like(self.rounding), torch.ones_like(self.bias)

    def _in_steps(self, features: Tensor, steps: Tensor, scratch: Tensor | None = None) -> Tensor:
        """The convolution with no bias, in units of each sample's step."""
        count, channels, height, width = features.shape
        rounded = torch.addcmul(self.rounding, features, self.input_ones / steps, out=scratch)
        padded = torch.empty(
            count, channels, height + 2, width + 2, dtype=torch.uint8, device="cpu", memory_format=torch.channels_last
        )
        padded.fill_(self.zero)[:, :, 1:-1, 1:-1] = rounded.view(torch.int32)
        inputs = padded, 1.0, 0, self.weight, self.scales, self.no_zeros, self.offsets
        return torch.ops.onednn.qconv_pointwise.default(*inputs, *_GEOMETRY, 1.0, 0, torch.float32, "none", [], None)


class Int8Conv(_Quantized):
    """For what SiLU gives, which it overwrites."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.weight, conv.bias, _SILU_ZERO)

    def forward(self, features: Tensor) -> Tensor:
        steps = features.amax((1, 2, 3), keepdim=True).div_(255 - self.zero).clamp_(min=-_LOWEST_SILU / self.zero)
        result = self._in_steps(features, steps, scratch=features)
        return torch.addcmul(self.bias, result, self.output_ones * steps, out=result)


class Int8Upsample(_Quantized):
    """Each of the four pixels that one becomes has its own 2×2 kernel."""

    _CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))

    def __init__(self, conv: nn.Conv2d) -> None:
        spread = spread_kernel(conv)
        kernels = torch.cat([spread[:, :, row::2, column::2] for row, column in self._CORNERS])
        super().__init__(kernels, torch.zeros(conv.out_channels) if conv.bias is None else conv.bias, _SIGNED_ZERO)

    def forward(self, features: Tensor, output_size: None = None) -> Tensor:
        count, _, height, width = features.shape
        steps = features.abs().amax((1, 2, 3), keepdim=True).div_(127).clamp_(min=1e-20)
        parts, steps = self._in_steps(features, steps).chunk(4, dim=1), self.output_ones * steps
        result = features.new_empty(count, 2 * height, 2 * width, len(self.bias)).permute(0, 3, 1, 2)
        for part, (row, column) in zip(parts, self._CORNERS, strict=True):
            inside = part[:, :, row : row + height, column : column + width]
            torch.addcmul(self.bias, inside, steps, out=result[:, :, row::2, column::2])
        return result
