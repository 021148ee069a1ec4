"""Small tensor operations that never make the host wait for a device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

type Row = Sequence[Any]  # of floats, or of tensors that broadcast over the batch

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def working_dtype(samples: Tensor) -> torch.dtype:
    """Half precision rounds the coefficients of small noise levels to zero."""
    return torch.promote_types(samples.dtype, torch.float32)


def to_device_async(values: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would make the host wait for all the work queued there."""
    if device.type == "mps" and values.dtype == torch.float64:  # which MPS does not have
        values = values.float()
    return values.to(device, non_blocking=device.type == "cuda")


def without_autocast(samples: Tensor) -> torch.autocast:
    """For work whose precision is not the caller's to lower."""
    return torch.autocast("cpu" if samples.is_meta else samples.device.type, enabled=False)


def per_sample(values: Tensor, samples: Tensor) -> Tensor:
    """One value, or one for each sample, shaped to broadcast over `samples`."""
    return to_device_async(values.to(working_dtype(samples)), samples.device).reshape(-1, *[1] * (samples.ndim - 1))


def is_free_to_read(values: Tensor) -> bool:
    """Whether looking at the values costs no device wait and breaks no compiled graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def combine(weights: Row, tensors: Sequence[Tensor]) -> Tensor:
    """Σ weight · tensor, in one pass over memory for each term."""
    # Multiplying by a Python float first makes a tensor of it, which costs as much as a small batch's pass.
    total = _ZERO.add(tensors[0], alpha=weights[0]) if isinstance(weights[0], float) else tensors[0] * weights[0]
    for weight, tensor in zip(weights[1 : len(tensors)], tensors[1:], strict=True):
        total = total.add_(tensor, alpha=weight) if isinstance(weight, float) else total.addcmul(tensor, weight)
    return total


class Table:
    """Float64 coefficients, with a row for each network call."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._on_host = values.tolist()
        self._on_device = values

    def cast_like(self, samples: Tensor) -> Tensor:
        dtype, values = working_dtype(samples), self._on_device
        if torch.compiler.is_compiling():
            return self.values.to(dtype).to(samples.device)
        if values.device != samples.device or values.dtype != dtype:
            values = self._on_device = self.values.to(dtype).to(samples.device)
        return values

    def row(self, index: int | Tensor, samples: Tensor) -> Row:
        """Floats for an index that the host knows. A tensor holds one index, or one for each sample."""
        if not isinstance(index, Tensor):
            return self._on_host[index]
        if len(index) not in (1, len(samples)):
            raise ValueError(f"got {len(index)} timesteps for {len(samples)} samples; give one, or one for each")
        rows = self.cast_like(samples).index_select(0, index)
        return rows.T.reshape(-1, len(rows), *[1] * (samples.ndim - 1)).unbind()
