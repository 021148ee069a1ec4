"""The other ways to run a `UNet2DModel` on a CPU, each at its best. OpenVINO's need `pip install openvino nncf`.

Each gives a function from a batch of noises to samples.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from diffusers import DDPMPipeline

from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.runtime.precision import native_half
from ddim_ext.schedulers.stock import run_scheduler
from ddim_ext.specs import named_scheduler

# Without these, importing OpenVINO or NNCF reports to its makers.
sys.modules["openvino_telemetry"] = None
os.environ["NNCF_CI"] = "1"

HAS_BFLOAT16 = native_half(torch.device("cpu")) is not None  # where it is emulated, it is slower than float32
_STOCK_BATCH, _STREAM_BATCHES, _SCALE_IMAGES = 16, (1, 2, 4, 8), 16


def _solver(model: str, spec: str, calls: int):
    """What `DDPMPipeline` does, which cannot run a scheduler whose `step` takes no generator."""
    config = Checkpoint(model).scheduler_config()
    return lambda network, noise: torch.no_grad()(run_scheduler)(network, named_scheduler(spec, config), calls, noise)


def stock(model: str, spec: str, calls: int, dtype: torch.dtype):
    unet, solve = DDPMPipeline.from_pretrained(model, dtype=dtype).unet, _solver(model, spec, calls)
    if dtype != torch.float32:
        unet.to(memory_format=torch.channels_last)

    def network(sample, timestep):
        return unet(sample.to(dtype), timestep).sample.float()

    return lambda noise: torch.cat([solve(network, batch) for batch in noise.split(_STOCK_BATCH)])


class _Plain(torch.nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, sample, timestep):
        return self.unet(sample, timestep).sample


def _follows_silu(op) -> bool:
    return op.get_type_name() == "Convolution" and op.input_value(0).get_node().get_type_name() == "Swish"


def convert_for_openvino(model: str, spec: str, calls: int, file: Path, int8: bool) -> None:
    """Save the network at its fastest batch size, with 8 bits in the residual convolutions. More ruin its pictures."""
    import nncf
    import openvino

    unet = _Plain(DDPMPipeline.from_pretrained(model).unet).eval()
    shape, seen = [unet.unet.config.in_channels, *[unet.unet.config.sample_size] * 2], []
    example, sizes = (torch.zeros(2, *shape), torch.tensor([1])), ({0: torch.export.Dim.DYNAMIC}, None)
    converted = openvino.convert_model(torch.export.export(unet, example, dynamic_shapes=sizes))
    converted.reshape({0: [-1, *shape], 1: [1]})

    def watched(sample, timestep):
        seen.extend([each.numpy(), timestep[None].long().numpy()] for each in sample.split(1))
        return unet(sample, timestep)

    if int8:
        _solver(model, spec, calls)(watched, torch.randn(_SCALE_IMAGES, *shape))
        layers = [
            op for op in converted.get_ordered_ops() if op.get_type_name() not in ("Constant", "Parameter", "Result")
        ]
        *residual, _output = filter(_follows_silu, layers)
        kept = [op.get_friendly_name() for op in layers if op not in residual]
        scope = nncf.IgnoredScope(names=kept, validate=False)
        converted = nncf.quantize(
            converted,
            nncf.Dataset(seen),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(seen),
            ignored_scope=scope,
        )

    def seconds_at(size: int) -> float:
        converted.reshape({0: [size, *shape], 1: [1]})
        openvino.save_model(converted, file, compress_to_fp16=False)
        make, noise = on_openvino(model, spec, 2, file), torch.randn(8 * torch.get_num_threads(), *shape)
        moments = [(make(noise), time.perf_counter())[1] for _ in range(5)]
        return torch.tensor(moments, dtype=torch.float64).diff().min().item()

    seconds_at(min(_STREAM_BATCHES, key=seconds_at))


def on_openvino(model: str, spec: str, calls: int, file: Path):
    """A stream for each core. The noises must fill whole batches."""
    import openvino

    streams, solve = torch.get_num_threads(), _solver(model, spec, calls)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if HAS_BFLOAT16 else "f32",
        "PERFORMANCE_HINT": "THROUGHPUT",
        "NUM_STREAMS": str(streams),
    }
    engine = openvino.compile_model(file, "CPU", settings)
    requests, size = [engine.create_infer_request() for _ in range(streams)], engine.input(0).shape[0]

    def network(request, sample, timestep):
        request.start_async([sample.numpy(), timestep[None].long().numpy()])
        request.wait()
        return torch.from_numpy(request.get_output_tensor(0).data.copy())

    def stream(request, noise):
        return torch.cat([solve(partial(network, request), batch) for batch in noise.split(size)])

    pool = ThreadPoolExecutor(streams)
    return lambda noise: torch.cat(list(pool.map(stream, requests, noise.chunk(streams))))
