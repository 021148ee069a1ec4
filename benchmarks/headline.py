"""The time to write images at equal error: a calibration, against the best stock scheduler at more calls.

Stock runs in float32, and on OpenVINO in bfloat16, the fastest other engine on a CPU (`pip install openvino`).
Run it on an otherwise idle machine.

python benchmarks/headline.py google/ddpm-cifar10-32 out/quality/calibrated-4
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import openvino
import torch
import tyro
from diffusers import DDPMPipeline

from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.io.reports import markdown_table
from ddim_ext.schedulers.stock import run_scheduler
from ddim_ext.specs import named_scheduler


def on_openvino(unet, batch_size: int):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unet = unet

        def forward(self, sample, timestep):
            return self.unet(sample, timestep).sample

    example = torch.zeros(batch_size, unet.config.in_channels, *[unet.config.sample_size] * 2), torch.tensor([1])
    converted = openvino.convert_model(Plain().eval(), example_input=example, input=[each.shape for each in example])
    engine = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    return lambda sample, timestep: torch.from_numpy(engine([sample.numpy(), timestep[None].long().numpy()])[0])


def stock_sampler(network, pipe, calls: int, batch_size: int):
    """What `DDPMPipeline` does, which cannot run a scheduler whose `step` takes no generator."""

    @torch.no_grad()
    def make():
        noise = torch.randn(batch_size, pipe.unet.config.in_channels, *[pipe.unet.config.sample_size] * 2)
        images = (run_scheduler(network, pipe.scheduler, calls, noise) / 2 + 0.5).clamp(0, 1)
        return SimpleNamespace(images=pipe.numpy_to_pil(images.permute(0, 2, 3, 1).numpy()))

    return make


def main(
    model: tyro.conf.Positional[str],
    calibration: tyro.conf.Positional[str],
    stock_scheduler: str = "DEISMultistepScheduler:solver_order=3,use_karras_sigmas=true",
    stock_calls: int = 10,
    num_images: int = 1000,
    batch_size: int = 20,
) -> None:
    stock, ours = DDPMPipeline.from_pretrained(model), GeneralizedDDIMPipeline.from_pretrained(calibration)
    stock.scheduler = named_scheduler(stock_scheduler, stock.scheduler.config)
    ours.set_progress_bar_config(disable=True)
    samplers = {
        "ours": lambda: ours(batch_size),
        "stock, float32": stock_sampler(lambda x, t: stock.unet(x, t).sample, stock, stock_calls, batch_size),
        "stock, OpenVINO": stock_sampler(on_openvino(stock.unet, batch_size), stock, stock_calls, batch_size),
    }
    seconds, step = Counter(), ours.scheduler.step

    def timed_step(*arguments, **options):
        started = time.perf_counter()
        result = step(*arguments, **options)
        seconds["step"] += time.perf_counter() - started
        return result

    ours.scheduler.step = timed_step
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, num_images, batch_size):
            for name, make in samplers.items():  # in turns, so that a slow spell hits all
                started = time.perf_counter()
                for index, image in enumerate(make().images, first):
                    image.save(Path(folder, f"{index}.png"))
                seconds[name] += time.perf_counter() - started
    rows = [
        {"sampler": name, "seconds": seconds[name], "over ours": seconds[name] / seconds["ours"]} for name in samplers
    ]
    print(markdown_table(rows))

    print(f"Our scheduler's share of the time, between the other engines: {seconds['step'] / seconds['ours']:.1%}")
    for size, repeats in ((batch_size, 5), (1, 20)):
        seconds["step"], started = 0, time.perf_counter()
        for _ in range(repeats):
            ours(size)
        print(f"Alone, at batch {size}: {seconds['step'] / (time.perf_counter() - started):.1%}")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
