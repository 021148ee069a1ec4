"""A `UNet2DModel`'s layers, written again to do the same with less work. They hold their own weights, for inference."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from torch import Tensor, nn

type Convert = Callable[[Any], Any]  # from a layer of the model to its twin

_MOST_PIXELS_IN_A_PRODUCT = 32 * 32  # the product holds a number for every pair of pixels
_PACKED_SHAPES = 2  # as many as a batch's pieces have. Each holds a copy of the weights.
_PRODUCTS, _FUSED = AttnProcessor(), AttnProcessor2_0()


def laid_out(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Always a copy: a weight that is mapped from a file is not aligned, which changes how its sums round."""
    layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
    return weight.detach().to(dtype, memory_format=layout, copy=True)


class Cast(nn.Module):
    """A layer that works in another precision than those around it."""

    def __init__(self, layer: nn.Module, inside: torch.dtype, outside: torch.dtype) -> None:
        super().__init__()
        self.layer, self.inside, self.outside = layer, inside, outside

    def forward(self, features: Tensor, *given: Any, **named: Any) -> Tensor:
        return self.layer(features.to(self.inside), *given, **named).to(self.outside)


class PrepackedConv(nn.Module):
    """Spares oneDNN from reordering the weights on every call, which costs a fifth of the time at batch 1.

    The layout that it wants depends on the input's shape, and going from one to another takes longer than the call.
    """

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias = None if conv.bias is None else laid_out(conv.bias, torch.float32)
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        self.packed_for = lru_cache(_PACKED_SHAPES)(partial(_packed, conv.weight.detach(), dtype, self.geometry))

    def forward(self, features: Tensor) -> Tensor:
        features = features.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise.default(
            features, self.packed_for(features.shape), self.bias, *self.geometry, "none", [], None
        )


def _packed(weight: Tensor, dtype: torch.dtype, geometry: tuple[Any, ...], input_shape: torch.Size) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(laid_out(weight, dtype), *geometry, list(input_shape))


def spread_kernel(conv: nn.Conv2d) -> Tensor:
    """Doubling the pixels and then this 3×3 convolution is a 4×4 one on the pixels spread out, at 4/9 of the work."""
    return F.avg_pool2d(F.pad(conv.weight.float(), (1, 1, 1, 1)), 2, stride=1, divisor_override=1)


class FusedUpsample(nn.Module):
    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = laid_out(spread_kernel(conv).flip(2, 3).transpose(0, 1), dtype)
        self.bias = None if conv.bias is None else laid_out(conv.bias, dtype)

    def forward(self, features: Tensor, output_size: None = None) -> Tensor:  # UNet2DModel always doubles
        return F.conv_transpose2d(features, self.weight, self.bias, stride=2, padding=1)


class Residual(nn.Module):
    """A `ResnetBlock2D` with SiLU and no resampling, which works in place wherever it can."""

    def __init__(self, block: Any, convert: Convert, convert_after_silu: Convert) -> None:
        super().__init__()
        self.norm1, self.norm2, self.time_emb_proj = map(convert, (block.norm1, block.norm2, block.time_emb_proj))
        self.conv1, self.conv2 = map(convert_after_silu, (block.conv1, block.conv2))
        self.shortcut = None if block.conv_shortcut is None else convert(block.conv_shortcut)
        self.scales, self.divisor = block.time_embedding_norm == "scale_shift", block.output_scale_factor

    def forward(self, features: Tensor, temb: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(features), inplace=True))
        time = self.time_emb_proj(F.silu(temb))[:, :, None, None]
        if self.scales:
            scale, shift = time.chunk(2, dim=1)
            hidden = torch.addcmul(shift, self.norm2(hidden), 1 + scale)
        else:
            hidden = self.norm2(hidden.add_(time))
        hidden = self.conv2(F.silu(hidden, inplace=True))
        return _joined(hidden, features if self.shortcut is None else self.shortcut(features), self.divisor)


class FoldedAttention(nn.Module):
    """With one head, the keys' projection folds into the queries' and the values' into the output's."""

    def __init__(self, attention: Any, convert: Convert, convert_inner: Convert, inner_dtype: torch.dtype) -> None:
        super().__init__()
        projections = attention.to_q, attention.to_k, attention.to_v, attention.to_out[0]
        (query, query_bias), (key, _), (value, value_bias), (out, out_bias) = (
            (laid_out(each.weight, torch.float32), laid_out(each.bias, torch.float32)) for each in projections
        )
        # The keys' bias adds the same to all of a query's scores, which softmax ignores.
        key = key.T * len(key) ** -0.5
        self.query = convert_inner(_pointwise(key @ query, key @ query_bias))
        self.out = convert_inner(_pointwise(out @ value, out @ value_bias + out_bias))
        self.norm, self.divisor = convert(attention.group_norm), attention.rescale_output_factor
        self.inner_dtype = inner_dtype

    def forward(self, features: Tensor, temb: Tensor | None = None) -> Tensor:
        normed = self.norm(features).to(self.inner_dtype, memory_format=torch.channels_last)
        queries, pixels = self.query(normed).flatten(2).mT, normed.flatten(2).mT
        if pixels.is_cpu and pixels.shape[1] <= _MOST_PIXELS_IN_A_PRODUCT:
            mixed = (queries @ pixels.mT).softmax(-1) @ pixels
        else:
            mixed = F.scaled_dot_product_attention(queries[:, None], pixels[:, None], pixels[:, None], scale=1)[:, 0]
        return _joined(self.out(mixed.mT.unflatten(2, features.shape[2:])).to(features.dtype), features, self.divisor)


def _pointwise(weight: Tensor, bias: Tensor) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1], len(weight), 1, device="meta")
    conv.weight, conv.bias = nn.Parameter(weight[:, :, None, None]), nn.Parameter(bias)
    return conv


def _joined(branch: Tensor, skipped: Tensor, divisor: float) -> Tensor:
    return branch.add_(skipped) if divisor == 1 else branch.add_(skipped).div_(divisor)


def tune_cpu_attention(module: nn.Module) -> None:
    """For training: with one wide head, two matrix products beat the CPU's fused kernel. Other modules are left."""
    if isinstance(module, Attention) and type(module.processor) is AttnProcessor2_0 and module.heads == 1:
        module.processor = _ProductsIfSmall()


class _ProductsIfSmall:
    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Any = None,
        temb: Any = None,
    ) -> Tensor:
        is_small = hidden_states.numel() // len(hidden_states) // attn.query_dim <= _MOST_PIXELS_IN_A_PRODUCT
        processor = _PRODUCTS if is_small else _FUSED
        return processor(attn, hidden_states, encoder_hidden_states, attention_mask, temb)
