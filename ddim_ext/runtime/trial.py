"""Tries a new twin against its model, on inputs that need no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext.core.tensors import without_autocast
from ddim_ext.runtime.fallback import relative_error, require_agreement
from ddim_ext.runtime.layers import PrepackedConv
from ddim_ext.runtime.precision import exact_float32, tolerance_of
from ddim_ext.runtime.twin import can_prepack, in_eval_mode, tuned_twin

_DRIFT_PAIRS = 4
_DRIFT_LEVELS = (0.78, 0.99)  # shares of the schedule, between which the input is nearly pure noise
_TRIAL_LEVEL = 0.1  # where the output depends most on the layers
# The most error, as a share of the output, at which a precision is chosen unasked. On the zoo and on CIFAR-10,
# an image is off by about that share, or by up to eight times it if the network predicts noise.
_CLOSE, _CLOSE_FOR_NOISE = 0.02, 0.0025


@torch.no_grad()
def faithful_twin(model: Any, dtypes: Sequence[torch.dtype], num_timesteps: int) -> tuple[Any, torch.dtype]:
    """The twin in the first of `dtypes` that is close to float32, or else the last. It raises if the two differ."""
    if model.device.type == "meta":
        return tuned_twin(model, dtypes[-1], prepack=False), dtypes[-1]
    sample, *conditions = _inputs(model, _noises(model, 1), torch.tensor([_TRIAL_LEVEL]), num_timesteps)
    with exact_float32(sample.is_cuda), without_autocast(sample):
        expected, exact = in_eval_mode(model)(sample.to(model.dtype), *conditions).sample, None
        if dtypes[0].itemsize < model.dtype.itemsize == 4:
            # Rounding would hide a small fault, which the same rewrites show in float32.
            exact = tuned_twin(model, torch.float32, prepack=False)
            require_agreement(exact(sample, *conditions).sample, expected, tolerance_of(torch.float32))
        for dtype in dtypes:
            twin = tuned_twin(model, dtype, can_prepack(model.device, dtype))
            if exact is None or dtype == torch.float32 or _remove_drift(twin, exact, model, num_timesteps):
                break
        require_agreement(twin(sample, *conditions).sample, expected, tolerance_of(dtype, model.dtype))
    return twin, dtype


def _remove_drift(twin: Any, exact: Any, model: Any, num_timesteps: int) -> bool:
    """Take the mean of a rounded twin's error out of its last bias, and say whether it is then close.

    Rounded weights shift each output channel by about 10⁻⁴. High noise amplifies that into a tint of a grey level.
    """
    # Each noise comes with its negative, so that the part of the error that follows the noise cancels.
    noise, levels = _noises(model, _DRIFT_PAIRS), torch.linspace(*_DRIFT_LEVELS, 2 * _DRIFT_PAIRS)
    inputs = _inputs(model, torch.cat([noise, -noise]), levels, num_timesteps)
    found, expected, last = twin(*inputs).sample, exact(*inputs).sample, twin.conv_out.layer
    if isinstance(last, nn.Conv2d | PrepackedConv) and last.bias is not None:
        drift = (found - expected).mean((0, 2, 3))
        last.bias, found = nn.Parameter(last.bias - drift, requires_grad=False), found - drift[:, None, None]
    shared = min(expected.shape[1], noise.shape[1])
    predicts_noise = relative_error(expected[:, :shared], inputs[0][:, :shared]) < 0.25
    return relative_error(found, expected) <= (_CLOSE_FOR_NOISE if predicts_noise else _CLOSE)


def _noises(model: Any, count: int) -> Tensor:
    side = max(32, 2 ** len(model.down_blocks))
    return torch.randn(count, model.config.in_channels, side, side, generator=torch.Generator().manual_seed(0))


def _inputs(model: Any, noise: Tensor, levels: Tensor, num_timesteps: int) -> tuple[Tensor, Tensor, Tensor | None]:
    total = model.time_proj.num_embeddings if isinstance(model.time_proj, nn.Embedding) else num_timesteps
    timesteps = (levels * total).long().to(model.device)
    labels = None if model.class_embedding is None else torch.zeros_like(timesteps)
    if isinstance(model.class_embedding, nn.Identity):  # its labels are added to the time's embedding as they are
        labels = torch.zeros(len(noise), 1, device=model.device)
    return noise.to(model.device, memory_format=torch.channels_last), timesteps, labels
