"""Speed beside stock diffusers, as ratios from one run. Run it on an otherwise idle machine.

python benchmarks/speed.py google/ddpm-cifar10-32
"""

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


def side_by_side(what: str, stock: Callable, ours: Callable, repeats: int, units: int = 1) -> dict:
    """The two take turns, so that a slow spell hits both. Each keeps its best time."""
    best = [float("inf")] * 2
    for _ in range(repeats):
        for side, work in enumerate((stock, ours)):
            started = time.perf_counter()
            work()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            best[side] = min(best[side], 1000 * (time.perf_counter() - started) / units)
    return {"what": what, "stock, ms": best[0], "ours, ms": best[1], "times faster": best[0] / best[1]}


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
) -> None:
    where = pick_device(device)
    stock, ours = (
        DDIMPipeline.from_pretrained(model).to(where),
        GeneralizedDDIMPipeline.from_pretrained(model).to(where),
    )
    for pipe in (stock, ours):
        pipe.set_progress_bar_config(disable=True)
    rows = []
    for size in batch_sizes:
        calls = [partial(pipe, batch_size=size, num_inference_steps=num_inference_steps) for pipe in (stock, ours)]
        rows.append(
            side_by_side(f"pipeline, per image and call, batch {size}", *calls, repeats, size * num_inference_steps)
        )
    for size in batch_sizes:
        sample = torch.randn(size, *ours.image_shape, device=where)
        for our_class in (GeneralizedDDIMScheduler, ProbabilityFlowScheduler):
            pair = [each.from_config(stock.scheduler.config) for each in (DDIMScheduler, our_class)]
            for scheduler in pair:
                scheduler.set_timesteps(50)
            steps = [partial(step_through, scheduler, sample) for scheduler in pair]
            rows.append(side_by_side(f"{our_class.__name__}.step, batch {size}", *steps, 10 * repeats, 50))
    starts = partial(python, "-c", "from diffusers import DDIMPipeline"), partial(python, "-m", "ddim_ext", "--help")
    rows.append(side_by_side("ddim-ext --help, against importing DDIMPipeline", *starts, 2))
    print(markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
