"""Noticing that a model has changed since its twin was built."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ddim_ext.runtime.twin import can_be_tuned


class Signature(NamedTuple):
    can_be_tuned: bool
    hooks: int
    storage: list[tuple[int, Any]]
    sums: list[float]
    """Writes through `.data`, as EMA makes them, leave no other trace."""


@torch.no_grad()
def signature_of(model: nn.Module) -> Signature:
    weights = [weight for weight in model.parameters() if not weight.is_meta]
    return Signature(
        can_be_tuned(model),
        sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()),
        [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights],
        torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).tolist() if weights else [],
    )
