"""Noise that depends on a seed and an image's index alone, and paths between noises."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def generators_for(seed: int, indices: Iterable[int], purpose: str = "sample") -> list[torch.Generator]:
    """One CPU generator for each index. Each `purpose` has its own, so held-out noises stay held out."""
    # torch keeps 32 bits of a seed. Hashing each index would repeat a noise in a quarter of 50,000-image runs.
    first = int.from_bytes(hashlib.sha256(f"{purpose} {seed}".encode()).digest()[:4], "big")
    return [torch.Generator().manual_seed((first + index) % 2**32) for index in indices]


def shared_generators(seed: int, count: int) -> list[torch.Generator]:
    """For an interpolation's frames, which get the same noise at each step so that the path stays smooth."""
    return generators_for(seed, [0] * count, "interpolation")


def draw_noise(generators: Sequence[torch.Generator], shape: Sequence[int]) -> Tensor:
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])


def slerp(start: Tensor, end: Tensor, shares: Tensor) -> Tensor:
    """Points along the arc from `start` to `end`. The chord would shrink the noise and blur the image."""
    angle = torch.cosine_similarity(start.flatten(), end.flatten(), dim=0).clamp(-1, 1).acos() / torch.pi
    shares = shares.to(start).reshape(-1, *[1] * start.ndim)
    # sin(s·θ) / sin θ, written with sinc so that equal ends give no 0 / 0.
    start_weight, end_weight = (share * (share * angle).sinc() / angle.sinc() for share in (1 - shares, shares))
    return start_weight * start + end_weight * end
