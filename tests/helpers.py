"""Tiny networks, exact denoisers and launchers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from diffusers import UNet2DModel
from PIL import Image
from safetensors.torch import load_file

from ddim_ext.cli import main
from ddim_ext.runtime.network import Network

ROOT = Path(__file__).parent.parent
SPACINGS = ("leading", "trailing", "linspace", "quadratic", "karras", "exponential", "auto")


def tiny_unet(seed=0, **options):
    config = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": None,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return UNet2DModel(**config | options).eval()


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def random_images(count, size=8, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), dtype=np.uint8)
    return [Image.fromarray(each) for each in values]


def read_pngs(folder):
    return np.stack([np.array(Image.open(path)) for path in sorted(Path(folder).glob("*.png"))]).astype(int)


def rmse(a, b):
    return (a - b).flatten(1).square().mean(1).sqrt().mean().item()


def solve(model, scheduler, sample, steps=None, timesteps=None, **step_options):
    """The plainest user's loop."""
    if steps is not None:
        scheduler.set_timesteps(steps)
    for t in scheduler.timesteps if timesteps is None else timesteps:
        output = model(scheduler.scale_model_input(sample, t), t).sample
        sample = scheduler.step(output, t, sample, **step_options).prev_sample
    return sample


def flags(**options):
    return [str(part) for name, value in options.items() for part in (f"--{name}", value)]


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=300)


def launch_two(*arguments, synchronised=True):
    """Two CPU processes under `accelerate launch`."""
    launcher = flags(num_processes=2, num_machines=1, main_process_ip="127.0.0.1", main_process_port=0)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    if synchronised:
        environment["ACCELERATE_USE_CPU"] = "true"
    return python("-m", "accelerate.commands.launch", "--multi_gpu", *launcher, *arguments, **environment)


def weights(folder):
    return load_file(folder / "unet" / "diffusion_pytorch_model.safetensors")


def fail_after(monkeypatch, calls):
    """Count network calls, and stop as Ctrl-C would after so many."""
    made = []

    def counted(self, *inputs):
        if len(made) == calls:
            raise KeyboardInterrupt
        made.append(len(inputs[0]))
        return call(self, *inputs)

    monkeypatch.undo()
    call = Network.__call__
    monkeypatch.setattr(Network, "__call__", counted)
    return made


def error_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code.startswith("ddim-ext: error: ") and "\n" not in stop.value.code
    return stop.value.code


def garment_classes(images):
    """What the zoo's classifier takes pictures in [0, 1] for."""
    return zoo.judge()(F.interpolate(torch.as_tensor(images).float(), 16, mode="area") * 2 - 1).argmax(1).tolist()
