"""Which precision a network runs in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def native_half(device: torch.device) -> torch.dtype | None:
    """The half precision that this hardware multiplies natively, if any."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else None
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    return torch.float16 if device.type == "mps" else None


def choose_dtype(unet: Any, precision: str) -> torch.dtype:
    # Fourier features of σ̄, and inputs as large as σ̄, do not survive half precision.
    if unet.config.time_embedding_type == "fourier":
        if precision not in ("auto", "fp32"):
            raise ValueError(f"a network with Fourier time features needs precision fp32; got {precision}")
        return torch.float32
    if precision != "auto":
        return DTYPES[precision]
    return unet.dtype if unet.dtype.itemsize == 2 else native_half(unet.device) or torch.float32


@contextmanager
def exact_float32(applies: bool) -> Iterator[None]:
    """cuDNN otherwise rounds float32 convolutions to 10 bits."""
    if not applies:
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before
