"""Noticing that a model has changed since its twin was built."""

import operator
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext.core.tensors import without_autocast
from ddim_ext.runtime.twin import global_hooks


class Signature:
    """Every attribute of every layer, and the weights' values."""

    def __init__(self, model: nn.Module) -> None:
        self._objects: list[Any] = [
            *global_hooks(),
            *vars(nn.functional).values(),
            *vars(getattr(model, "config", model)).values(),
            nn.Conv2d._conv_forward,
        ]
        layers, tensors = [model], []
        for layer in layers:
            state = vars(layer)
            self._objects += [type(layer), type(layer).forward, *state.values()]
            self._objects += [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
            if "processor" in state:
                self._objects += [type(layer.processor).__call__, *getattr(layer.processor, "__dict__", {}).values()]
            layers += [each for each in layer._modules.values() if each is not None]
            tensors += [*layer._parameters.values(), *layer._buffers.values()]
        self._objects += layers + tensors
        present = [each for each in tensors if each is not None and not each.is_meta]
        self._storage = [(each.data_ptr(), each.is_inference() or each._version) for each in present]
        self._checksums = _checksums(present)

    def matches(self, other: Signature) -> bool:
        return (
            len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects, strict=True))
            and self._storage == other._storage
            and self._checksums.equal(other._checksums)
        )


def checksums(model: nn.Module) -> Tensor:
    """Numbers that change with the weights. Writes through `.data`, as EMA makes them, leave no other trace."""
    return _checksums([weight for weight in model.parameters() if not weight.is_meta])


@torch.no_grad()
def _checksums(tensors: list[Tensor]) -> Tensor:
    found = [torch.empty(0)]
    for _, on_one_device in groupby(tensors, lambda each: each.device):
        group = list(on_one_device)
        with without_autocast(group[0]):
            found.append(torch.cat([_projected(each) for each in group]).float().cpu())
    return torch.cat(found).nan_to_num()


def _projected(values: Tensor) -> Tensor:
    """Each row along a random direction, since a plain sum would miss a flipped kernel."""
    values = values if values.is_floating_point() and values.dtype.itemsize > 1 else values.float()
    if values.ndim < 2:
        return values.flatten()
    rows = values.flatten(1)
    return rows.mv(_direction(rows.shape[1], rows.dtype, rows.device))


@lru_cache(256)
def _direction(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (0.5 + torch.rand(length, generator=torch.Generator().manual_seed(0), device="cpu")).to(device, dtype)
