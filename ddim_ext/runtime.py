"""How the network runs: on which device, in which precision, and whether it is compiled."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext import checks
from ddim_ext.checkpoints import HALF_DTYPES, fingerprint
from ddim_ext.tuning import can_be_tuned, tuned_twin

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Compiling takes about a minute. These are the shortest jobs, in seconds, that it is expected to repay.
_COMPILE_BREAK_EVEN = {"cpu": 3600.0, "cuda": 150.0}
_CALLS_BEFORE_DECIDING = 5


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or else CUDA, then MPS, then the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {str(error).splitlines()[0]}") from error


def native_half(device: torch.device) -> torch.dtype | None:
    """The half precision that this hardware multiplies natively, if any."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else None
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    return torch.float16 if device.type == "mps" else None


def image_shape(unet_config: Any) -> tuple[int, int, int]:
    """Channels, height and width."""
    size = unet_config.sample_size
    if size is None:
        raise ValueError("the model's config has no sample_size; set it, or pass latents")
    height, width = (size, size) if isinstance(size, int) else size
    return unet_config.in_channels, height, width


def default_batch_size(device: torch.device, shape: tuple[int, ...]) -> int:
    """Enough pixels to fill the device, and few enough to stay in its memory or cache."""
    pixels = 16 * 32 * 32 if device.type == "cpu" else 64 * 32 * 32
    if device.type == "cuda":
        pixels = min(torch.cuda.get_device_properties(device).total_memory // 32_768, 1024 * 32 * 32)
    return max(1, pixels // (shape[-2] * shape[-1]))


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


class Network:
    """Calls a model on the tuned path: full precision in and out, whatever it uses inside."""

    def __init__(self, model: Any, precision: str = "auto") -> None:
        checks.one_of("precision", precision, ("auto", *DTYPES))
        self.model, self.precision = model, precision
        self.calls = 0
        self._signature = _signature(model)
        self._fingerprint = cache(partial(fingerprint, model))
        self._is_tuned = can_be_tuned(model)
        self.dtype = self._choose_dtype()
        prepack = model.device.type == "cpu" and _can_prepack(self.dtype)
        self._eager = tuned_twin(model, self.dtype, prepack) if self._is_tuned else model
        self._compiled: Any = None
        self._compiled_shape: torch.Size | None = None
        self.expect(0)

    def _choose_dtype(self) -> torch.dtype:
        if not self._is_tuned:
            return self.model.dtype
        # Fourier features of σ̄, and inputs as large as σ̄, do not survive half precision.
        if self.model.config.time_embedding_type == "fourier":
            if self.precision not in ("auto", "fp32"):
                raise ValueError(f"a network with Fourier time features needs precision fp32; got {self.precision}")
            return torch.float32
        if self.precision != "auto":
            return DTYPES[self.precision]
        return self.model.dtype if self.model.dtype.itemsize == 2 else native_half(self.model.device) or torch.float32

    def serves(self, model: Any, precision: str) -> bool:
        """Whether this still stands for `model`, whose weights may have been trained, swapped or moved."""
        return model is self.model and precision == self.precision and _signature(model) == self._signature

    def is_one_of(self, fingerprints: Collection[str]) -> bool:
        return any(self._fingerprint(dtype) in fingerprints for dtype in HALF_DTYPES)

    def expect(self, image_calls: int) -> None:
        """Announce a job of this many single-image calls, so that a long one is compiled early."""
        self._expected, self._timed_images, self._timed_calls, self._seconds = image_calls, 0, 0, 0.0

    def __call__(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        self.calls += 1
        conditions = {} if class_labels is None else {"class_labels": class_labels}
        if not self._is_tuned:
            return self.model(sample.to(self.dtype), timestep, **conditions).sample.to(sample.dtype)
        inputs = sample.to(torch.float32, memory_format=torch.channels_last)
        timestep = timestep.to(sample.device).expand(len(sample))
        with torch.no_grad(), exact_float32(inputs.is_cuda and self.dtype == torch.float32):
            if self._compiled_shape is None and self._repays_compiling():
                self._compile(inputs, timestep, conditions)
            network = self._compiled if sample.shape == self._compiled_shape else self._eager
            started = time.perf_counter()
            output = network(inputs, timestep, **conditions).sample
            self._note_time(time.perf_counter() - started, len(sample))
        # A copy, because a CUDA graph overwrites its output on the next call.
        return output.to(sample.dtype, memory_format=torch.contiguous_format, copy=True)

    def _note_time(self, seconds: float, images: int) -> None:
        if self.calls > 1:  # the first call also chooses kernels
            self._seconds += seconds
            self._timed_images += images
            self._timed_calls += 1

    def _repays_compiling(self) -> bool:
        if self._timed_calls < _CALLS_BEFORE_DECIDING:
            return False
        # With no job announced, the best guess is that as much work lies ahead as behind.
        remaining = self._expected - self._timed_images if self._expected else self._timed_images
        break_even = _COMPILE_BREAK_EVEN.get(self.model.device.type, float("inf"))
        return remaining * self._seconds / self._timed_images > break_even

    def _compile(self, inputs: Tensor, timestep: Tensor, conditions: dict[str, Tensor]) -> None:
        """Compile for this batch shape alone. Any other, such as a short last batch, runs eagerly."""
        self._compiled_shape = inputs.shape
        options = {"triton.cudagraphs": True} if inputs.is_cuda else {"freezing": True}
        twin = tuned_twin(self.model, self.dtype, prepack=False)
        self._compiled = torch.compile(twin, dynamic=False, options=dict(options))
        try:
            self._compiled(inputs, timestep, **conditions)
        except torch._dynamo.exc.TorchDynamoException as error:  # most often, no C++ compiler
            logger.warning("Running without compilation: %s", str(error).splitlines()[0])
            self._compiled = self._eager


def _can_prepack(dtype: torch.dtype) -> bool:
    on_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and dtype in (torch.float32, native_half(torch.device("cpu")))


@torch.no_grad()
def _signature(model: nn.Module) -> Any:
    # Sums, because writes through `.data`, as EMA makes them, leave no other trace.
    weights = [weight for weight in model.parameters() if not weight.is_meta]
    sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).tolist() if weights else []
    return (
        can_be_tuned(model),
        [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights],
        sums,
    )
