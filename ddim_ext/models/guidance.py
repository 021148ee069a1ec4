"""Classifier-free guidance (Ho and Salimans, arXiv 2207.12598)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall


class Guidance(NamedTuple):
    scale: float
    null_row: int


def guided(network: NetworkCall, guidance: Guidance | None) -> NetworkCall:
    """Both branches in one batch. x̂₀ is linear in the output, so mixing outputs suits every prediction type."""
    if guidance is None:
        return network

    def call(sample: Tensor, timestep: Tensor, class_labels: Tensor) -> Tensor:
        labels = torch.cat([torch.full_like(class_labels, guidance.null_row), class_labels])
        timesteps = timestep.repeat(2) if timestep.ndim and timestep.shape[0] > 1 else timestep
        outputs, count, channels = (
            network(torch.cat([sample, sample]), timesteps, labels),
            sample.shape[0],
            sample.shape[1],
        )
        null, asked = outputs[:count], outputs[count:]
        mixed = null[:, :channels] + guidance.scale * (asked - null)[:, :channels]
        return (
            mixed if asked.shape[1] == channels else torch.cat([mixed, asked[:, channels:]], dim=1)
        )  # with its variance

    return call
