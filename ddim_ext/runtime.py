"""How the network runs: on which device, in which precision, and whether it is compiled and replayed."""

import logging
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ddim_ext import checks, graphs
from ddim_ext.checkpoints import HALF_DTYPES, fingerprint
from ddim_ext.core.process import sent, without_autocast
from ddim_ext.tuning import can_be_tuned, remove_drift, tuned_twin

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Compiling takes about a minute. These are the shortest jobs, in seconds, that it is expected to repay.
_COMPILE_BREAK_EVEN = {"cpu": 3600.0, "cuda": 150.0}
_TIMED_CALLS = 4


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
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    for side in (height, width):
        checks.whole_number("each side in the model's sample_size", side, 1, checks.MAX_SIDE)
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

    def __init__(self, model: Any, precision: str = "auto", num_timesteps: int = 1000) -> None:
        checks.one_of("precision", precision, ("auto", *DTYPES))
        self.model, self.precision = model, precision
        self.device = model.device
        self._signature = _signature(model)
        self._fingerprint = cache(partial(fingerprint, model))
        self.is_tuned = can_be_tuned(model)
        self.dtype = self._choose_dtype()
        prepack = model.device.type == "cpu" and _can_prepack(self.dtype)
        self._eager = tuned_twin(model, self.dtype, prepack) if self.is_tuned else model
        if self.is_tuned and self.dtype.itemsize < model.dtype.itemsize == 4 and not _hooks(model):
            with exact_float32(self.device.type == "cuda"), without_autocast(self._eager.conv_out.bias):
                remove_drift(self._eager, model, num_timesteps)
        self._may_replay = self.is_tuned and model.device.type in graphs.GRAPH_DEVICES and not _hooks(model)
        self._graphs = graphs.Graphs(model.device)
        self._weakly: Any = weakref.proxy(self)  # for the graphs, whose memory a reference cycle would hold
        self._compiled: Any = None
        self._compiled_shape: torch.Size | None = None
        self.expect(0)

    def _choose_dtype(self) -> torch.dtype:
        if not self.is_tuned:
            return self.model.dtype
        # Fourier features of σ̄, and inputs as large as σ̄, do not survive half precision.
        if self.model.config.time_embedding_type == "fourier":
            if self.precision not in ("auto", "fp32"):
                raise ValueError(f"a network with Fourier time features needs precision fp32; got {self.precision}")
            return torch.float32
        if self.precision != "auto":
            return DTYPES[self.precision]
        return self.model.dtype if self.model.dtype.itemsize == 2 else native_half(self.model.device) or torch.float32

    def is_current(self) -> bool:
        """Whether this still stands for its model, whose weights may have been trained, swapped or moved."""
        return _signature(self.model) == self._signature

    def is_one_of(self, fingerprints: Collection[str]) -> bool:
        return any(self._fingerprint(dtype) in fingerprints for dtype in HALF_DTYPES)

    def expect(self, image_calls: int) -> None:
        """Announce a job of this many single-image calls, so that a long one is compiled early."""
        self._expected = image_calls
        self._done: Counter[torch.Size] = Counter()
        self._seconds: defaultdict[torch.Size, list[float]] = defaultdict(list)

    def __call__(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None = None) -> Tensor:
        if class_labels is not None:
            class_labels = sent(class_labels, sample.device)
        if not self.is_tuned:
            conditions = {} if class_labels is None else {"class_labels": class_labels}
            return self.model(sample.to(self.dtype), timestep, **conditions).sample.to(sample.dtype)
        inputs = sample, sent(timestep, sample.device).expand(len(sample)), class_labels
        self._done[sample.shape] += len(sample)
        if self._repays_compiling() and sample.shape == self._main_shape:
            self._compile(sample)
        if self.can_replay:
            return self._replayed_call(*inputs)
        return self._timed(*inputs) if self._is_timing else self._forward(*inputs)

    @property
    def can_replay(self) -> bool:
        """Whether calls may go into a CUDA graph, which would skip hooks, timing and compiling."""
        return self._may_replay and not self._is_timing and not self._repays_compiling()

    def replay(self, name: Hashable, loop: Callable[..., Tensor], calls: int, start: Tensor, *others: Any) -> Tensor:
        """`loop(network, start, *others)`, which calls the network `calls` times, as one CUDA graph."""
        self._done[start.shape] += calls * len(start)
        return self._graphs.run(name, partial(loop, partial(Network._replayed_call, self._weakly)), start, *others)

    def _replayed_call(self, sample: Tensor, timestep: Tensor, class_labels: Tensor | None) -> Tensor:
        forward = partial(Network._forward, self._weakly)
        return self._graphs.run("call", forward, sample, timestep.expand(len(sample)), class_labels)

    def _forward(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None) -> Tensor:
        network = self._compiled if sample.shape == self._compiled_shape else self._eager
        with torch.inference_mode(), exact_float32(sample.is_cuda), without_autocast(sample):
            # Fresh copies look alike to the compiler wherever they came from, so it never recompiles inside a graph.
            inputs = sample.to(torch.float32, memory_format=torch.channels_last, copy=True)
            conditions = [
                None if each is None else each.clone(memory_format=torch.contiguous_format)
                for each in (timesteps, class_labels)
            ]
            output = network(inputs, *conditions).sample
        return output.to(sample.dtype, memory_format=torch.contiguous_format, copy=True)

    @property
    def _main_shape(self) -> torch.Size:
        """The batch shape that most of the work has had. It alone is timed and compiled."""
        return max(self._done, key=self._done.__getitem__, default=torch.Size())

    @property
    def _is_timing(self) -> bool:
        return len(self._seconds[self._main_shape]) < _TIMED_CALLS

    def _timed(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None) -> Tensor:
        started = time.perf_counter()
        output = self._forward(sample, timesteps, class_labels)
        if sample.is_cuda:
            torch.cuda.synchronize(sample.device)
        self._seconds[sample.shape].append(time.perf_counter() - started)
        return output

    def _repays_compiling(self) -> bool:
        if self._is_timing or self._compiled_shape is not None:
            return False
        # With no job announced, the best guess is that as much work lies ahead as behind.
        remaining = self._expected - self._done.total() if self._expected else self._done.total()
        return repays_compiling(remaining * min(self._seconds[self._main_shape]) / self._main_shape[0], self.device)

    def _compile(self, sample: Tensor) -> None:
        """Compile for this batch shape alone. Any other, such as a short last batch, runs eagerly."""
        self._graphs.clear()
        twin = tuned_twin(self.model, self.dtype, prepack=False)
        twin.conv_out = self._eager.conv_out
        self._compiled = compiled(twin, freezing=not sample.is_cuda)
        self._compiled_shape = sample.shape


def repays_compiling(seconds: float, device: torch.device) -> bool:
    """Whether this much work ahead is expected to end sooner if it is compiled first."""
    return seconds > _COMPILE_BREAK_EVEN.get(device.type, float("inf"))


def compiled(model: Callable[..., Any], freezing: bool = False) -> Callable[..., Any]:
    """`torch.compile`, or the model as it is on a machine that cannot compile."""
    chosen = torch.compile(model, dynamic=False, options={"freezing": freezing})

    def call(*inputs: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:  # most often, no C++ compiler
            logger.warning("Running without compilation: %s", str(error).splitlines()[0])
            chosen = model
            return model(*inputs)

    return call


def in_fitting_batches(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result], owner: Any
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Each batch of `owner.batch_size` items, with its result. That size halves whenever memory runs out."""
    done = 0
    while done < len(items):
        batch = items[done : done + owner.batch_size]
        try:
            result = work(batch)
        except torch.OutOfMemoryError as error:
            if len(batch) == 1:
                raise MemoryError(f"one image does not fit in the device's memory: {error}") from error
            owner.batch_size = len(batch) // 2
            continue
        done += len(batch)
        yield batch, result


def _can_prepack(dtype: torch.dtype) -> bool:
    on_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and dtype in (torch.float32, native_half(torch.device("cpu")))


def _hooks(model: nn.Module) -> int:
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


@torch.no_grad()
def _signature(model: nn.Module) -> Any:
    # Sums, because writes through `.data`, as EMA makes them, leave no other trace.
    weights = [weight for weight in model.parameters() if not weight.is_meta]
    sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).tolist() if weights else []
    return (
        can_be_tuned(model),
        _hooks(model),
        [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights],
        sums,
    )
