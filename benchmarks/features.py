"""Every feature's time in Python and as a command, beside the stock way. Run it on an otherwise idle machine.

python benchmarks/features.py
python benchmarks/features.py --model google/ddpm-cifar10-32 --cases 32,16,1000 --calls 5
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import tyro

FEATURES = (
    *("sample", "edit", "invert", "interpolate", "calibrate"),
    *("evaluate", "likelihood", "sweep", "train", "distill"),
)
_REFERENCE_IMAGES = 16


def command_for(feature: str, case: SimpleNamespace) -> list[str]:
    batch, steps = ["--batch_size", case.batch], ["--num_inference_steps", case.calls]
    images, data = ["--num_images", case.images], ["--dataset_name", case.data]
    loop = [*data, "--train_batch_size", case.batch, "--output_dir", "out"]
    weights = ["--inception_weights", case.inception_weights] if case.inception_weights else []
    arguments = {
        "sample": [case.model, *images, *steps, *batch],
        "edit": [case.model, case.data, *steps, *batch],
        "invert": [case.model, *data, *steps, *batch],
        "interpolate": [case.model, 0, 1, "--num_frames", case.images, *steps, *batch],
        "calibrate": [case.model, "--max_network_calls", case.calibration_calls, *batch],
        "evaluate": [case.data, "--reference", case.reference, *weights, *batch],
        "likelihood": [case.model, *data, "--num_timesteps", case.calls, *batch],
        "sweep": [case.model, "--schedulers", "ode", "--num_converged", 1, *images, *steps, *batch],
        "train": ["--model", case.model, "--max_train_steps", case.updates, *loop],
        "distill": [
            *("--teacher", case.model, "--start_steps", 8, "--num_eval_images", 1),
            *("--steps_per_stage", case.updates, *loop),
        ],
    }[feature]
    return [feature, *map(str, arguments), "--device", case.device, *case.flags.split()]


def time_networks() -> list[float]:
    """From here on, the list gains the seconds of each forward pass, and of each training pass with its backward."""
    import torch

    from ddim_ext.evaluation.features import Extractor
    from ddim_ext.models.codecs import LatentCodec
    from ddim_ext.runtime.fast_path import FastPath
    from ddim_ext.runtime.network import Network
    from ddim_ext.training.loop import Trainer

    spent, running = [], []

    def timed(method):
        def call(*arguments, **named):
            running.append(time.perf_counter())
            result = method(*arguments, **named)
            started = running.pop()
            if not running:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                spent.append(time.perf_counter() - started)
            return result

        return call

    calls = [(owner, "__call__") for owner in (Network, FastPath, Extractor)]
    for owner, name in [*calls, (FastPath, "replay"), (LatentCodec, "decode"), (Trainer, "_accumulate")]:
        setattr(owner, name, timed(getattr(owner, name)))
    return spent


def run_one(side: str, feature: str, described: str) -> None:
    """In a process of its own. The clock for Python starts after the imports."""
    case, spent = SimpleNamespace(**json.loads(described)), []
    if side == "stock":
        work, argument = getattr(importlib.import_module("stock_ways"), feature), case
    else:
        from ddim_ext import cli

        cli.load_job(feature)
        work, argument, spent = cli.main, command_for(feature, case), time_networks()
    started = time.perf_counter()
    work(argument)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        json.dumps(
            {"python": seconds, "networks": sum(spent), "peak": peak >> (20 if sys.platform == "darwin" else 10)}
        )
    )


def measure(side: str, feature: str, case: SimpleNamespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"HF_ASSETS_CACHE": folder}
        command, started = (
            [sys.executable, __file__, "--one", side, feature, json.dumps(vars(case))],
            time.perf_counter(),
        )
        run = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr)
        return json.loads(run.stdout.splitlines()[-1]) | {"command": time.perf_counter() - started}


def medians(runs) -> dict:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def random_model(folder: Path, side: int) -> str:
    """Small, so that whatever is not the network shows. Random weights time the same as real ones."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    levels = min(6, side.bit_length() - 3)  # down to 8 pixels
    blocks = {"down_block_types": ("DownBlock2D",) * levels, "up_block_types": ("UpBlock2D",) * levels}
    widths = {"block_out_channels": (16, 16, 16, 32, 64, 64)[-levels:], "layers_per_block": 1, "norm_num_groups": 8}
    DDPMPipeline(UNet2DModel(side, **blocks, **widths, attention_head_dim=None), DDPMScheduler()).save_pretrained(
        folder
    )
    return str(folder)


def random_images(folder: Path, side: int, count: int) -> str:
    import numpy as np
    from PIL import Image

    folder.mkdir()
    for index, coarse in enumerate(np.random.default_rng(count).integers(0, 256, (count, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC).save(folder / f"{index}.png")
    return str(folder)


def main(
    features: tuple[str, ...] = FEATURES,
    cases: tuple[str, ...] = ("32,1,100", "32,64,100", "32,64,1000", "256,1,100"),
    calls: int = 2,
    model: str | None = None,
    stock: bool = True,
    device: str = "cpu",
    inception_weights: Path | None = None,
    flags: str = "",
    repeats: int = 3,
) -> None:
    """Print one row for each feature and case.

    Args:
        cases: each is pixels, batch and images. A calibration gets five calls for each image, or the fewest it can use.
        calls: network calls for each image.
        model: a checkpoint of the cases' size. By default a small one with random weights.
        stock: whether to run the stock way too.
        flags: more for our commands, such as a mask or a guidance scale.
        repeats: runs of each, whose median is shown.
    """
    print("| Feature | Pixels, batch, images | Python, s | Command, s | In networks | Peak MB |", end="")
    print(
        " Stock Python, s | Stock script, s | Times faster |\n|" if stock else "\n|", " --- |" * (6 + 3 * stock), sep=""
    )
    for described in cases:
        side, batch, images = map(int, described.split(","))
        with tempfile.TemporaryDirectory() as folder:
            case = SimpleNamespace(side=side, batch=batch, images=images, calls=calls, device=device, flags=flags)
            case.model = model or random_model(Path(folder, "model"), side)
            case.data = random_images(Path(folder, "data"), side, images)
            case.reference = random_images(Path(folder, "reference"), side, _REFERENCE_IMAGES)
            case.reference_images, case.updates = _REFERENCE_IMAGES, images // batch
            case.calibration_calls = max(5 * images, 70 * max(batch, 16))
            case.inception_weights = inception_weights and str(inception_weights.resolve())
            for feature in features:
                sides = ("ours", "stock")[: 1 + stock]
                runs = [[measure(each, feature, case) for each in sides] for _ in range(repeats)]
                ours, *others = map(medians, zip(*runs, strict=True))
                cells = [f"{ours['python']:.1f}", f"{ours['command']:.1f}", f"{ours['networks'] / ours['python']:.0%}"]
                cells.append(str(ours["peak"]))
                for theirs in others:
                    ratios = ", ".join(f"{theirs[way] / ours[way]:.1f}" for way in ("python", "command"))
                    cells += [f"{theirs['python']:.1f}", f"{theirs['command']:.1f}", ratios]
                print(f"| {feature} | {side}, {batch}, {images} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run_one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else tyro.cli(main, use_underscores=True)
