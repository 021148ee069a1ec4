"""A faster twin of a `UNet2DModel`, which computes the same function and leaves the original alone."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ddim_ext.runtime.precision import native_half

_DRIFT_PAIRS = 4
_DRIFT_LEVELS = (0.78, 0.99)  # shares of the schedule, between which the input is nearly pure noise


def can_be_tuned(model: nn.Module) -> bool:
    """Subclasses, compiled models and offloaded ones do things that a twin would not."""
    return type(model) is UNet2DModel and not any("forward" in vars(module) for module in model.modules())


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
        twin.conv_in = _FullPrecisionConv(model.conv_in, dtype)
        twin.conv_out = _FullPrecisionConv(model.conv_out, torch.float32)
    return twin.eval()


@torch.no_grad()
def remove_drift(twin: Any, model: UNet2DModel, num_timesteps: int) -> None:
    """Take the mean of a half-precision twin's error out of its last bias.

    Rounded weights shift each output channel by about 10⁻⁴. High noise amplifies that into a tint of a grey level.
    """
    if isinstance(model.class_embedding, nn.Identity):  # which has no label that is sure to be valid
        return
    side, generator = max(32, 2 ** len(model.down_blocks)), torch.Generator().manual_seed(0)
    noise = torch.randn(_DRIFT_PAIRS, model.config.in_channels, side, side, generator=generator)
    total = model.time_proj.num_embeddings if isinstance(model.time_proj, nn.Embedding) else num_timesteps
    timesteps = torch.linspace(*_DRIFT_LEVELS, 2 * _DRIFT_PAIRS) * total
    # Each noise comes with its negative, so that the part of the error that follows the noise cancels.
    sample = torch.cat([noise, -noise]).to(model.device, memory_format=torch.channels_last)
    timesteps = timesteps.long().to(model.device)
    inputs = sample, timesteps, None if model.class_embedding is None else torch.zeros_like(timesteps)
    error = twin(*inputs).sample - tuned_twin(model, torch.float32, prepack=False)(*inputs).sample
    twin.conv_out.bias = twin.conv_out.bias - error.mean((0, 2, 3))


def _convert(module: nn.Module, dtype: torch.dtype, prepack: bool, in_attention: bool = False) -> nn.Module:
    if isinstance(module, nn.Linear) and not in_attention and dtype != torch.float32:  # it reads the embedding
        return _Rounded(_convert(module, torch.float32, prepack), dtype)
    if type(module) is nn.GroupNorm and module.affine and module.weight.is_cpu:  # whose kernel mixes precisions
        dtype = torch.float32
    if _is_nearest_then_conv(module):
        return _FusedUpsample(module.get_submodule("conv"), dtype)
    if prepack and type(module) is nn.Conv2d and not module._forward_hooks and not module._forward_pre_hooks:
        return _PrepackedConv(module, dtype)
    twin = copy.copy(module)  # shallow, so the user's hooks still fire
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
        module.processor = AttnProcessor()


def _laid_out(weight: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
    return weight.detach().to(dtype, memory_format=layout)


def _is_nearest_then_conv(module: nn.Module) -> bool:
    conv = getattr(module, "conv", None) if type(module) is Upsample2D else None
    return type(conv) is nn.Conv2d and conv.kernel_size == (3, 3) and conv.padding == (1, 1) and module.norm is None


class _Rounded(nn.Module):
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


class _FullPrecisionConv(_Convolution):
    def __init__(self, conv: nn.Conv2d, output_dtype: torch.dtype) -> None:
        super().__init__(conv.weight, conv.bias, torch.float32)
        self.padding, self.output_dtype = conv.padding, output_dtype

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features.float(), self.weight, self.bias, padding=self.padding).to(self.output_dtype)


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
