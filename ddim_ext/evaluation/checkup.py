"""Runs each fast path beside plain float32, on a small network with random weights."""

import copy
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.plans import sample
from ddim_ext.models.sampling import run_plan
from ddim_ext.runtime import fallback, graphs
from ddim_ext.runtime.compiling import compiled
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.precision import DTYPES, exact_float32, has_int8, native_half, tolerance_of
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

type Row = dict[str, Any]
type Work = Callable[[], Tensor]

_STEPS, _BATCH = 4, 8
_WARM_UPS, _TIMED_RUNS = 3, 3  # a whole loop is recorded in its third run


class _NotUsed(Exception):
    """The path gave way to a plainer one."""


def describe_machine(device: torch.device) -> dict[str, str]:
    versions = {"ddim-ext": version("ddim-ext"), "torch": str(torch.__version__), "diffusers": version("diffusers")}
    hardware = f"{torch.backends.cpu.get_cpu_capability()} × {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda})"
    return versions | {
        "Python": platform.python_version(),
        platform.system(): platform.machine(),
        str(device): hardware,
    }


def check_paths(device: torch.device) -> Iterator[Row]:
    checkup, half = _Checkup(device), native_half(device)
    best = next(name for name, dtype in DTYPES.items() if dtype == (half or torch.float32))
    sampling = partial(_compare, *checkup.timed(checkup.plain_sampling))
    for precision in dict.fromkeys(("fp32", best, *["int8"] * has_int8(device))):
        yield sampling(f"tuned twin, {precision}", precision, lambda: checkup.timed(checkup.twin(precision)))  # noqa: B023
    may_replay, may_compile = device.type in graphs.GRAPH_DEVICES, device.type in ("cpu", "cuda")
    if fallback.is_eager():
        yield {"path": "CUDA graphs and compiling", "result": "turned off by DDIM_EXT_EAGER"}
        may_replay = may_compile = False
    if may_replay:
        yield sampling(f"CUDA graph, {best}", best, lambda: checkup.replayed(best, compiles=False))
    if may_compile and not may_replay:
        yield sampling(f"compiled, {best}", best, lambda: checkup.timed(checkup.twin(best, compiles=True)))
    if may_replay:
        yield sampling(f"compiled, in a CUDA graph, {best}", best, lambda: checkup.replayed(best, compiles=True))

    training = partial(_compare, *checkup.timed(checkup.gradients("fp32")))
    if half is not None:
        yield training(f"training, {best}", best, lambda: checkup.timed(checkup.gradients(best)))
    if may_compile and device.type == "cuda":
        yield training(f"compiled training, {best}", best, lambda: checkup.timed(checkup.gradients(best, True)))


def _compare(expected: Tensor, plain: float, path: str, precision: str, run: Callable[[], tuple[Tensor, float]]) -> Row:
    try:
        found, seconds = run()
    except Exception as error:  # a report of what failed is this job's purpose
        return {"path": path, "result": f"failed: {fallback.first_line(error)}"}
    error_size = fallback.relative_error(found, expected)
    result = "agrees" if error_size <= tolerance_of(DTYPES[precision]) else "differs"
    return {"path": path, "result": result, "error": error_size, "speed-up": plain / seconds}


class _Checkup:
    def __init__(self, device: torch.device) -> None:
        torch.default_generator.manual_seed(0)
        blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
        unet = UNet2DModel(32, block_out_channels=(64, 128), layers_per_block=1, attention_head_dim=None, **blocks)
        self._unet, self._device = unet.eval().to(device), device
        self._noise = torch.randn(_BATCH, 3, 32, 32).to(device)
        # A random ε network's samples grow without bound, and a v network's do not.
        self._plan = ProbabilityFlowScheduler(prediction_type="v_prediction").make_plan(_STEPS)

    def timed(self, work: Work) -> tuple[Tensor, float]:
        seconds = []
        for _ in range(_WARM_UPS + _TIMED_RUNS):
            started, result = time.perf_counter(), work().cpu()
            seconds.append(time.perf_counter() - started)
        return result, min(seconds[_WARM_UPS:])

    @torch.no_grad()
    def _sampled(self, network: NetworkCall) -> Tensor:
        return sample(denoiser_of(network), self._plan, self._noise)

    def plain_sampling(self) -> Tensor:
        with exact_float32(self._noise.is_cuda):
            return self._sampled(lambda *inputs: self._unet(*inputs).sample)

    def _network(self, precision: str, compiles: bool, replays: bool) -> Network:
        network = Network(self._unet, precision)
        if (path := network.path) is None:
            raise _NotUsed(fallback.causes.get("the network's tuned twin"))
        path.may_replay, path.may_compile = replays, False
        if compiles:
            path.compile(self._noise, self._plan.timesteps[0].to(self._device).expand(_BATCH), None)
            if path.compiled_shape is None:
                raise _NotUsed(fallback.causes.get("compilation"))
        return network

    def twin(self, precision: str, compiles: bool = False) -> Work:
        return partial(self._sampled, self._network(precision, compiles, replays=False))

    @torch.no_grad()
    def replayed(self, precision: str, compiles: bool) -> tuple[Tensor, float]:
        network = self._network(precision, compiles, replays=True)
        found = self.timed(partial(run_plan, network, self._plan, self._noise, self._device))
        if network.path is None or not len(network.path.graphs):
            raise _NotUsed(fallback.causes.get("CUDA graphs"))
        return found

    def gradients(self, precision: str, compiles: bool = False) -> Work:
        is_half = precision != "fp32"
        unet = copy.deepcopy(self._unet).to(memory_format=torch.channels_last) if is_half else self._unet
        forward = compiled(unet) if compiles else unet
        timesteps = torch.linspace(0, 999, _BATCH).long().to(self._device)

        def work() -> Tensor:
            with exact_float32(self._noise.is_cuda and not is_half):
                with torch.autocast(self._device.type, DTYPES[precision] if is_half else None, enabled=is_half):
                    output = forward(self._noise, timesteps).sample
                # A sum, so that float16's gradients do not underflow.
                loss = (output.float() - self._noise).square().mean((0, 1)).sum()
                return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(unet.parameters()))])

        return work
