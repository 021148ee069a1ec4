"""Which precision a network runs in."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from diffusers import UNet2DModel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
LARGE_NETWORK = 1_000_000  # parameters
_INT8_CHANNELS = 64  # in a network's narrowest layers. With fewer, rounding to 8 bits costs more than it saves.


def native_half(device: torch.device) -> torch.dtype | None:
    """The half precision that this hardware multiplies natively, if any."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else None
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_has("avx512_bf16") else None
    return torch.float16 if device.type == "mps" else None


def half_that_pays(model: Any) -> torch.dtype | None:
    """On a CPU, converting to and fro costs a small network more than it saves."""
    return native_half(model.device) if model.device.type != "cpu" or model.num_parameters() >= LARGE_NETWORK else None


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and _cpu_has("avx2")


def largest_int8_weight() -> int:
    """Without VNNI, pairs of products are added in 16 bits, which larger weights would overflow."""
    return 127 if _cpu_has("avx512_vnni") or _cpu_has("avx_vnni") else 64


def _cpu_has(instructions: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(instructions))


def dtypes_to_try(unet: Any, precision: str) -> list[torch.dtype]:
    """Fastest first. They follow from the network and the hardware, and no timing, so that a rerun chooses alike."""
    # Fourier features of σ̄, and inputs as large as σ̄, do not survive half precision.
    if unet.config.time_embedding_type == "fourier":
        if precision not in ("auto", "fp32"):
            raise ValueError(f"a network with Fourier time features needs precision fp32; got {precision}")
        return [torch.float32]
    if precision == "int8" and not has_int8(unet.device):
        raise ValueError("precision int8 needs an x86 CPU with AVX2")
    if precision != "auto":
        return [DTYPES[precision]]
    if unet.dtype.itemsize == 2:
        return [unet.dtype]
    pays = has_int8(unet.device) and min(unet.config.block_out_channels) >= _INT8_CHANNELS
    return [torch.int8] * pays + [half_that_pays(unet) or torch.float32]


def without_int8(unet: Any, precision: str) -> str:
    """In place of `auto`, the precision that it would choose if there were no 8 bits."""
    if precision != "auto" or type(unet) is not UNet2DModel:
        return precision
    return precision_named(name_of(dtypes_to_try(unet, precision)[-1])) or precision


def precision_named(dtype_name: object) -> str | None:
    return next((name for name, dtype in DTYPES.items() if name_of(dtype) == dtype_name), None)


def name_of(dtype: torch.dtype) -> str:
    """As `settings.json` has it."""
    return str(dtype).removeprefix("torch.")


def tolerance_of(*dtypes: torch.dtype) -> float:
    """The relative error in a network's output past which the cause is more than rounding."""
    return 0.1 if min(dtype.itemsize for dtype in dtypes) < 4 else 0.002


class _ExactConvolutions:
    """The setting is the whole process's, so the first thread in changes it and the last one out restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._changed: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        cudnn: Any = torch.backends.cudnn
        with self._lock:
            self._users += 1
            # The convolutions' own setting comes last, because its default, to follow cuDNN's, cannot be set again.
            for level in (cudnn, cudnn.conv):
                if cudnn.conv.fp32_precision != "ieee":
                    shown, level.fp32_precision = level.fp32_precision, "none"
                    is_inherited = level.fp32_precision == shown
                    self._changed.append((level, "none" if is_inherited else shown))
                    level.fp32_precision = "ieee"

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                level, before = self._changed.pop()
                level.fp32_precision = before


_EXACT_CONVOLUTIONS = _ExactConvolutions()


def exact_float32(applies: bool) -> AbstractContextManager[None]:
    """cuDNN otherwise rounds float32 convolutions to 10 bits."""
    return _EXACT_CONVOLUTIONS if applies else nullcontext()
