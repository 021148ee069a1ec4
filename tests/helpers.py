"""Tiny networks, exact denoisers and launchers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from diffusers import ConfigMixin, DDPMScheduler, ModelMixin, UNet2DModel
from PIL import Image

ROOT = Path(__file__).parent.parent
SCALED_LINEAR = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
COSINE = {"beta_schedule": "squaredcos_cap_v2"}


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


class Mixture(ModelMixin, ConfigMixin):
    """The exact denoiser of a mixture of Gaussians whose spectra fall off as photographs' do."""

    config_name = "config.json"

    def __init__(self, shape=(3, 8, 8), components=4, mean=0.0, variance=0.1, slope=1.2, **schedule):
        super().__init__()
        self.register_to_config(in_channels=shape[0], sample_size=shape[1] if shape[1] == shape[2] else shape[1:])
        self.prediction_type = schedule.get("prediction_type", "epsilon")
        if self.prediction_type != "score":
            self.alpha_bar = DDPMScheduler(**schedule).alphas_cumprod.double()
        frequency = torch.fft.fftfreq(shape[1])[:, None] ** 2 + torch.fft.rfftfreq(shape[2]) ** 2
        spectrum = (frequency.double() + (0.7 / shape[1]) ** 2) ** -slope
        self.spectrum = spectrum / spectrum.mean() * variance
        draws = torch.randn(components, *shape, generator=generator(), dtype=torch.float64)
        self.means = mean + (0.7 * self.filter(draws, self.spectrum.sqrt()) if components > 1 else 0 * draws)
        self.anchor = torch.nn.Parameter(torch.zeros(1))
        self.image_calls = 0

    @staticmethod
    def filter(images, gain):
        return torch.fft.irfft2(torch.fft.rfft2(images) * gain, s=images.shape[-2:])

    def denoise(self, sample, alpha, sigma):
        """E[x₀ | α x₀ + σ ε = sample], for α and σ of shape (batch, 1, 1, 1)."""
        offsets = sample[:, None] - alpha[:, None] * self.means
        whitened = self.filter(offsets, 1 / (alpha**2 * self.spectrum + sigma**2)[:, None])
        shares = (-0.5 * (offsets * whitened).sum((2, 3, 4))).softmax(1)[..., None, None, None]
        return (shares * self.means).sum(1) + alpha * self.filter((shares * whitened).sum(1), self.spectrum)

    def forward(self, sample, timestep):
        self.image_calls += len(sample)
        x, t = sample.double(), torch.as_tensor(timestep).double().reshape(-1, 1, 1, 1)
        if self.prediction_type == "score":
            return SimpleNamespace(sample=((self.denoise(x, torch.ones_like(t), t) - x) / t**2).to(sample.dtype))
        sigma_bars = (1 / self.alpha_bar - 1).sqrt()
        sigma_bar = sigma_bars[t.floor().long()] ** (1 - t.frac()) * sigma_bars[t.ceil().long()] ** t.frac()
        alpha, sigma = (1 + sigma_bar**2).rsqrt(), (1 + sigma_bar**-2).rsqrt()
        clean = self.denoise(x, alpha, sigma)
        noise = (x - alpha * clean) / sigma
        outputs = {"epsilon": noise, "sample": clean, "v_prediction": alpha * noise - sigma * clean}
        return SimpleNamespace(sample=outputs[self.prediction_type].to(sample.dtype))

    def gaussian_flow(self, sample, start, end):
        """With one component, the ODE's closed form between two σ̄, on variance-preserving samples."""
        offset = sample * (1 + start**2) ** 0.5 - self.means
        gain = ((self.spectrum + end**2) / (self.spectrum + start**2)).sqrt()
        return (self.means + self.filter(offset, gain)) / (1 + end**2) ** 0.5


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
