"""A faster twin of a `UNet2DModel`, which computes the same function and leaves the original alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import nn

from ddim_ext.runtime import layers
from ddim_ext.runtime.int8 import Int8Conv, Int8Upsample
from ddim_ext.runtime.precision import native_half

_KNOWN_CODE = ("torch.nn.modules.", "diffusers.models.", "diffusers.utils.", layers.__name__)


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
    return device.type == "cpu" and on_x86 and dtype in (torch.float32, torch.int8, native_half(device))


@torch.no_grad()
def tuned_twin(model: UNet2DModel, dtype: torch.dtype, prepack: bool) -> Any:
    """Channels-last in `dtype`, taking and returning float32. `prepack` lays weights out for the CPU's kernels."""
    exact, is_int8 = _Rewriter(torch.float32, prepack), dtype == torch.int8
    rest = replace(exact, int8=True) if is_int8 else replace(exact, dtype=dtype)
    twin = rest.convert(model)
    if dtype != torch.float32:
        # A rounded embedding errs the same way in every pixel and every call, so its error adds up along a path.
        for name in ("time_proj", "time_embedding", "class_embedding"):
            if (embedding := getattr(model, name)) is not None:
                setattr(twin, name, exact.convert(embedding))
        # An ε error is 157 times as large in x̂₀ at the top level, and these two layers cost almost nothing.
        twin.conv_in = layers.Cast(exact.convert(model.conv_in), torch.float32, rest.dtype)
        twin.conv_out = layers.Cast(exact.convert(model.conv_out), torch.float32, torch.float32)
    return twin.eval()


def in_eval_mode(module: nn.Module) -> Any:
    """The module itself but for its mode, which stays as it is in the original."""
    other = copy.copy(module)
    other._modules = {name: child if child is None else in_eval_mode(child) for name, child in module._modules.items()}
    other.training = False
    return other


@dataclass(frozen=True)
class _Rewriter:
    """Features pass between layers in `dtype`. With `int8` that is float32, whose plain passes a CPU runs fastest."""

    dtype: torch.dtype
    prepack: bool
    int8: bool = False
    in_attention: bool = False

    @property
    def _products(self) -> _Rewriter:
        """For matrix products that have no 8-bit form. Shortcuts are among them: 8 bits there ruin the picture."""
        half = native_half(torch.device("cpu")) or torch.float32
        return _Rewriter(half, self.prepack) if self.int8 else self

    def convert(self, module: Any) -> Any:
        products = self._products
        if _is_plain_residual(module):
            return layers.Residual(module, self.convert, self._convert_after_silu)
        if _is_plain_attention(module):
            return layers.FoldedAttention(module, self.convert, products.convert, products.dtype)
        if _is_nearest_then_conv(module):
            return Int8Upsample(module.conv) if self.int8 else layers.FusedUpsample(module.conv, self.dtype)
        if self.int8 and isinstance(module, nn.Conv2d | Attention | ResnetBlock2D):
            return layers.Cast(products.convert(module), products.dtype, self.dtype)
        if self.prepack and _is_plain_convolution(module):
            return layers.PrepackedConv(module, self.dtype)
        if self.dtype != torch.float32:
            exact = replace(self, dtype=torch.float32)
            if isinstance(module, nn.Linear) and not self.in_attention:  # it reads the embedding
                return layers.Cast(exact.convert(module), torch.float32, self.dtype)
            if type(module) is nn.GroupNorm and module.affine and module.weight.is_cpu:  # whose kernel mixes precisions
                return exact.convert(module)
        return replace(self, in_attention=self.in_attention or isinstance(module, Attention))._copy(module)

    def _convert_after_silu(self, conv: Any) -> Any:
        return Int8Conv(conv) if self.int8 and _keeps_size(conv) else self.convert(conv)

    def _copy(self, module: nn.Module) -> nn.Module:
        twin = copy.copy(module)
        twin._modules = {name: each if each is None else self.convert(each) for name, each in module._modules.items()}
        twin._buffers = dict(module._buffers)
        twin._parameters = {
            name: each if each is None else nn.Parameter(layers.laid_out(each, self.dtype), requires_grad=False)
            for name, each in module._parameters.items()
        }
        return twin


def _is_plain_convolution(module: Any) -> TypeGuard[nn.Conv2d]:
    return type(module) is nn.Conv2d and module.padding_mode == "zeros" and isinstance(module.padding, tuple)


def _keeps_size(conv: Any) -> bool:
    if not _is_plain_convolution(conv):
        return False
    geometry = conv.weight.shape[2:], conv.padding, conv.stride, conv.dilation, conv.groups
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)


def _is_nearest_then_conv(module: Any) -> bool:
    if type(module) is not Upsample2D or not _keeps_size(getattr(module, "conv", None)):
        return False
    doubles = module.interpolate and module.use_conv and not module.use_conv_transpose and module.norm is None
    return doubles and module.name == "conv"


def _is_plain_residual(block: Any) -> bool:
    if type(block) is not ResnetBlock2D or block.upsample is not None or block.downsample is not None:
        return False
    # Its twin overwrites what these give, so each must make a new tensor.
    parts = block.norm1, block.norm2, block.conv1, block.conv2, block.nonlinearity, block.dropout, block.time_emb_proj
    kinds = [nn.GroupNorm, nn.GroupNorm, nn.Conv2d, nn.Conv2d, nn.SiLU, nn.Dropout, nn.Linear]
    reads_time = block.time_embedding_norm in ("default", "scale_shift") and not block.skip_time_act
    return reads_time and list(map(type, parts)) == kinds and not block.nonlinearity.inplace


def _is_plain_attention(module: Any) -> bool:
    if type(module) is not Attention or type(module.processor) is not AttnProcessor2_0 or module.heads != 1:
        return False
    projections = module.to_q, module.to_k, module.to_v, module.to_out[0]
    return (
        all(type(each) is nn.Linear and each.bias is not None for each in projections)
        and (type(module.group_norm), type(module.to_out[1])) == (nn.GroupNorm, nn.Dropout)
        and module.spatial_norm is module.norm_q is module.norm_k is None
        and module.residual_connection
    )
