"""Speed beside stock diffusers, as ratios from one run. Run it on an otherwise idle machine.

python benchmarks/speed.py google/ddpm-cifar10-32
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import tyro
from diffusers import DDIMPipeline, DDIMScheduler

from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.io.reports import markdown_table
from ddim_ext.runtime.devices import pick_device

_WARM_UPS = 3


def in_turns(works: dict[str, Callable], repeats: int, units: int = 1) -> dict[str, float]:
    """Each one's median milliseconds for a unit. They take turns, so that a slow spell hits all."""
    times = {name: [] for name in works}
    for _ in range(_WARM_UPS + repeats):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - started) / units)
    return {name: statistics.median(each[_WARM_UPS:]) for name, each in times.items()}


def side_by_side(what: str, stock: Callable, ours: Callable, repeats: int, units: int = 1) -> dict:
    stock, ours = in_turns({"stock": stock, "ours": ours}, repeats, units).values()
    return {"what": what, "stock, ms": stock, "ours, ms": ours, "times faster": stock / ours}


def pipelines(model: str, device: torch.device, compiles: bool) -> dict:
    load = partial(GeneralizedDDIMPipeline.from_pretrained, model)
    pipes = {"stock, float32": DDIMPipeline.from_pretrained(model), "ours": load()}
    if compiles:
        pipes["stock, half, compiled"] = DDIMPipeline.from_pretrained(model, dtype=torch.float16)
        pipes["ours, compiled"] = load()
    for pipe in pipes.values():
        pipe.to(device).set_progress_bar_config(disable=True)
    if compiles:
        pipes["stock, half, compiled"].unet.to(memory_format=torch.channels_last).compile(
            mode="reduce-overhead", dynamic=False
        )
        pipes["ours, compiled"].network.expect(10**12)  # as a long job does
    return pipes


def step_through(scheduler, sample):
    for timestep in scheduler.timesteps:
        scheduler.step(sample, timestep, sample)


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main(
    model: tyro.conf.Positional[str],
    batch_sizes: tuple[int, ...] = (1, 16),
    num_inference_steps: int = 5,
    repeats: int = 3,
    device: str | None = None,
    compiles: bool = False,
    overheads: bool = True,
) -> None:
    """Time each image's network call in a pipeline, and then the `overheads`: a scheduler's step, and starting."""
    where, rows = pick_device(device), []
    for size in batch_sizes:
        pipes = pipelines(model, where, compiles)
        keywords = {"batch_size": size, "num_inference_steps": num_inference_steps, "output_type": "np"}
        times = in_turns(
            {name: partial(pipe, **keywords) for name, pipe in pipes.items()}, repeats, size * num_inference_steps
        )
        rows += [
            {"batch": size, "pipeline": name, "ms": each, "times faster": times["stock, float32"] / each}
            for name, each in times.items()
        ]
    print(markdown_table(rows))
    if overheads:
        print(markdown_table(overhead_rows(pipes["stock, float32"], pipes["ours"], batch_sizes, repeats)))


def overhead_rows(stock, ours, batch_sizes, repeats):
    rows = []
    for size in batch_sizes:
        sample = torch.randn(size, *ours.image_shape, device=ours.device)
        for our_class in (GeneralizedDDIMScheduler, ProbabilityFlowScheduler):
            pair = [each.from_config(stock.scheduler.config) for each in (DDIMScheduler, our_class)]
            for scheduler in pair:
                scheduler.set_timesteps(50)
            steps = [partial(step_through, scheduler, sample) for scheduler in pair]
            rows.append(side_by_side(f"{our_class.__name__}.step, batch {size}", *steps, 10 * repeats, 50))
    starts = partial(python, "-c", "from diffusers import DDIMPipeline"), partial(python, "-m", "ddim_ext", "--help")
    rows.append(side_by_side("ddim-ext --help, against importing DDIMPipeline", *starts, 1))
    return rows


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
