"""A faster twin of a `UNet2DModel`, which computes the same function and leaves the original alone."""

import copy
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ddim_ext.runtime.precision import native_half

_KNOWN_CODE = ("torch.nn.modules.", "diffusers.models.", "diffusers.utils.", __name__)
_MOST_PIXELS_IN_A_PRODUCT = 32 * 32  # the product holds a number for every pair of pixels
_PRODUCTS, _FUSED = AttnProcessor(), AttnProcessor2_0()


def global_hooks() -> list[Any]:
    return [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]


def can_be_tuned(model: nn.Module) -> bool:
    return type(model) is UNet2DModel and is_all_stock_code(model)


def is_all_stock_code(model: nn.Module) -> bool:
    """Whether all of the model is torch's and diffusers' own code, and nothing watches or edits its calls."""
    return _is_known_code(nn.Conv2d._conv_forward) and not global_hooks() and all(map(_is_stock_layer, model.modules()))


def _is_stock_layer(layer: nn.Module) -> bool:
    kind, state = type(layer), vars(layer)
    is_patched = any(callable(each) and hasattr(kind, name) for name, each in state.items())
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks
    return (
        kind.__module__.startswith(_KNOWN_CODE)
        and _is_known_code(kind.forward)
        and ("processor" not in state or _is_known_code(type(layer.processor).__call__))
        and not (is_patched or is_hooked)
    )


def _is_known_code(function: Any) -> bool:
    # Where it was defined, since a wrapper takes the `__module__` of what it wraps.
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(_KNOWN_CODE)


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and on_x86 and dtype in (torch.float32, native_half(device))


@torch.no_grad()
def tuned_twin(model: UNet2DModel, dtype: torch.dtype, prepack: bool) -> Any:
    """Channels-last in `dtype`, taking and returning float32. `prepack` lays weights out for the CPU's kernels."""
    twin = _convert(model, dtype, prepack)
    if dtype != torch.float32:
        # A rounded embedding errs the same way in every pixel and every call, so its error adds up along a path.
        for name in ("time_proj", "time_embedding", "class_embedding"):
            if (embedding := getattr(model, name)) is not None:
                setattr(twin, name, _convert(embedding, torch.float32, prepack))
        # An ε error is 157 times as large in x̂₀ at the top level, and these two layers cost almost nothing.
        twin.conv_in = _InFloat32(_convert(model.conv_in, torch.float32, prepack=False), dtype)
        twin.conv_out = _InFloat32(_convert(model.conv_out, torch.float32, prepack=False), torch.float32)
    return twin.eval()


def in_eval_mode(module: nn.Module) -> Any:
    """The module itself but for its mode, which stays as it is in the original."""
    other = copy.copy(module)
    other._modules = {name: child if child is None else in_eval_mode(child) for name, child in module._modules.items()}
    other.training = False
    return other


def _convert(module: nn.Module, dtype: torch.dtype, prepack: bool, in_attention: bool = False) -> nn.Module:
    if isinstance(module, nn.Linear) and not in_attention and dtype != torch.float32:  # it reads the embedding
        return _InFloat32(_convert(module, torch.float32, prepack), dtype)
    if type(module) is nn.GroupNorm and module.affine and module.weight.is_cpu:  # whose kernel mixes precisions
        dtype = torch.float32
    if _is_nearest_then_conv(module):
        return _FusedUpsample(module.get_submodule("conv"), dtype)
    if prepack and _is_plain_convolution(module):
        return _PrepackedConv(module, dtype)
    twin = copy.copy(module)
    in_attention = in_attention or isinstance(module, Attention)
    twin._modules = {
        name: child if child is None else _convert(child, dtype, prepack, in_attention)
        for name, child in module._modules.items()
    }
    twin._buffers = dict(module._buffers)
    twin._parameters = {
        name: value if value is None else nn.Parameter(_laid_out(value, dtype), requires_grad=False)
        for name, value in module._parameters.items()
    }
    if prepack:
        tune_cpu_attention(twin)
    return twin


def tune_cpu_attention(module: nn.Module) -> None:
    """For one wide head, two matrix products beat the CPU's fused kernel. Any other module is left alone."""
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


def _laid_out(weight: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
    return weight.detach().to(dtype, memory_format=layout)


def _is_plain_convolution(module: Any) -> TypeGuard[nn.Conv2d]:
    return type(module) is nn.Conv2d and module.padding_mode == "zeros" and isinstance(module.padding, tuple)


def _is_nearest_then_conv(module: Any) -> bool:
    if type(module) is not Upsample2D or not _is_plain_convolution(conv := getattr(module, "conv", None)):
        return False
    doubles = module.interpolate and module.use_conv and not module.use_conv_transpose and module.norm is None
    geometry = conv.weight.shape[2:], conv.padding, conv.stride, conv.dilation, conv.groups
    return doubles and module.name == "conv" and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.output_dtype = layer, dtype

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(features.float()).to(self.output_dtype)


class _Convolution(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _laid_out(weight, dtype)
        self.bias = None if bias is None else _laid_out(bias, dtype)


class _FusedUpsample(_Convolution):
    """Doubling the pixels and then a 3×3 convolution is one 4×4 transposed convolution, at 4/9 of the work."""

    def __init__(self, conv: nn.Module, dtype: torch.dtype) -> None:
        assert isinstance(conv, nn.Conv2d)
        spread = F.avg_pool2d(F.pad(conv.weight.float(), (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
        super().__init__(spread.flip(2, 3).transpose(0, 1), conv.bias, dtype)

    def forward(self, features: Tensor, output_size: None = None) -> Tensor:  # UNet2DModel always doubles
        return F.conv_transpose2d(features, self.weight, self.bias, stride=2, padding=1)


class _PrepackedConv(_Convolution):
    """Spares oneDNN from reordering the weights on every call, which costs a fifth of the time at batch 1."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__(conv.weight, conv.bias, dtype)
        self.bias = None if conv.bias is None else _laid_out(conv.bias, torch.float32)
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        typical_input = [16, conv.in_channels, 16, 16]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, typical_input)

    def forward(self, features: Tensor) -> Tensor:
        features = features.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            features, self.weight, self.bias, *self.geometry, "none", [], None
        )
