"""Tries a new twin against its model, on inputs that need no data."""

from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext.core.tensors import without_autocast
from ddim_ext.runtime.fallback import require_agreement
from ddim_ext.runtime.precision import exact_float32, tolerance_of
from ddim_ext.runtime.twin import can_prepack, in_eval_mode, tuned_twin

_DRIFT_PAIRS = 4
_DRIFT_LEVELS = (0.78, 0.99)  # shares of the schedule, between which the input is nearly pure noise
_TRIAL_LEVEL = 0.1  # where the output depends most on the layers


@torch.no_grad()
def faithful_twin(model: Any, dtype: torch.dtype, num_timesteps: int) -> Any:
    """The model's twin in `dtype`. It raises if the two differ."""
    twin = tuned_twin(model, dtype, can_prepack(model.device, dtype))
    if model.device.type == "meta":
        return twin
    sample, *conditions = _inputs(model, _noises(model, 1), torch.tensor([_TRIAL_LEVEL]), num_timesteps)
    with exact_float32(sample.is_cuda), without_autocast(sample):
        expected = in_eval_mode(model)(sample.to(model.dtype), *conditions).sample
        if dtype.itemsize < model.dtype.itemsize == 4:
            # Half precision's rounding would hide a small fault, which the same rewrites show in float32.
            exact = tuned_twin(model, torch.float32, prepack=False)
            require_agreement(exact(sample, *conditions).sample, expected, tolerance_of(torch.float32))
            _remove_drift(twin, exact, model, num_timesteps)
        require_agreement(twin(sample, *conditions).sample, expected, tolerance_of(dtype, model.dtype))
    return twin


def _remove_drift(twin: Any, exact: Any, model: Any, num_timesteps: int) -> None:
    """Take the mean of a half-precision twin's error out of its last bias.

    Rounded weights shift each output channel by about 10⁻⁴. High noise amplifies that into a tint of a grey level.
    """
    last = twin.conv_out.layer
    if type(last) is nn.Conv2d and last.bias is not None:
        # Each noise comes with its negative, so that the part of the error that follows the noise cancels.
        noise, levels = _noises(model, _DRIFT_PAIRS), torch.linspace(*_DRIFT_LEVELS, 2 * _DRIFT_PAIRS)
        inputs = _inputs(model, torch.cat([noise, -noise]), levels, num_timesteps)
        error = twin(*inputs).sample - exact(*inputs).sample
        last.bias = nn.Parameter(last.bias - error.mean((0, 2, 3)), requires_grad=False)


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
