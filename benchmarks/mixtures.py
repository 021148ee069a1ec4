"""Denoisers that are known exactly."""

from types import SimpleNamespace

import torch
from diffusers import ConfigMixin, DDPMScheduler, ModelMixin

SCALED_LINEAR = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
COSINE = {"beta_schedule": "squaredcos_cap_v2"}


class Mixture(ModelMixin, ConfigMixin):
    """The exact denoiser of a mixture of Gaussians whose spectra fall off as photographs' do.

    `shape` is the channels and any number of sides. `schedule` holds a DDPM's options, or a `prediction_type`
    of `score` or `flow_prediction`, or EDM's `sigma_data`.
    """

    config_name = "config.json"

    def __init__(self, shape=(3, 8, 8), components=4, mean=0.0, variance=0.1, slope=1.2, **schedule):
        super().__init__()
        channels, *sides = shape
        self.register_to_config(in_channels=channels, sample_size=sides[0] if len(set(sides)) == 1 else sides)
        self.prediction_type, self.sigma_data = schedule.get("prediction_type", "epsilon"), schedule.get("sigma_data")
        if self.prediction_type not in ("score", "flow_prediction") and not self.sigma_data:
            self.alpha_bar = DDPMScheduler(**schedule).alphas_cumprod.double()
        axes = torch.meshgrid(*map(torch.fft.fftfreq, sides[:-1]), torch.fft.rfftfreq(sides[-1]), indexing="ij")
        spectrum = (sum(each**2 for each in axes).double() + (0.7 / sides[0]) ** 2) ** -slope
        self.sides, self.spectrum = sides, spectrum / spectrum.mean() * variance
        draws = torch.randn(components, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        self.means = mean + (0.7 * self.filter(draws, self.spectrum.sqrt()) if components > 1 else 0 * draws)
        self.anchor = torch.nn.Parameter(torch.zeros(1))
        self.image_calls = 0

    def filter(self, images, gain):
        return torch.fft.irfftn(torch.fft.rfftn(images, self.sides) * gain, self.sides)

    def denoise(self, sample, alpha, sigma):
        """E[x₀ | α x₀ + σ ε = sample], for α and σ that broadcast over the batch."""
        offsets = sample[:, None] - alpha[:, None] * self.means
        whitened = self.filter(offsets, 1 / (alpha**2 * self.spectrum + sigma**2)[:, None])
        shares = (-0.5 * (offsets * whitened).flatten(2).sum(2)).softmax(1).view(len(sample), -1, *[1] * sample[0].ndim)
        return (shares * self.means).sum(1) + alpha * self.filter((shares * whitened).sum(1), self.spectrum)

    def forward(self, sample, timestep):
        self.image_calls += len(sample)
        t = torch.as_tensor(timestep).double().reshape(-1, *[1] * sample[0].ndim)
        return SimpleNamespace(sample=self._output(sample.double(), t).to(sample.dtype))

    def _output(self, x, t):
        if self.prediction_type == "score":
            return (self.denoise(x, torch.ones_like(t), t) - x) / t**2
        if self.prediction_type == "flow_prediction":
            return (x - self.denoise(x, 1 - t / 1000, t / 1000)) / (t / 1000)
        if data := self.sigma_data:
            sigma = (4 * t).exp()
            norm = (sigma**2 + data**2).sqrt()
            return (self.denoise(x * norm, torch.ones_like(t), sigma) - x * data**2 / norm) * norm / (sigma * data)
        sigma_bars = (1 / self.alpha_bar - 1).sqrt()
        sigma_bar = sigma_bars[t.floor().long()] ** (1 - t.frac()) * sigma_bars[t.ceil().long()] ** t.frac()
        alpha, sigma = (1 + sigma_bar**2).rsqrt(), (1 + sigma_bar**-2).rsqrt()
        clean = self.denoise(x, alpha, sigma)
        noise = (x - alpha * clean) / sigma
        return {"epsilon": noise, "sample": clean, "v_prediction": alpha * noise - sigma * clean}[self.prediction_type]

    def gaussian_flow(self, sample, start, end):
        """With one component, the ODE's closed form between two σ̄, on variance-preserving samples."""
        offset = sample * (1 + start**2) ** 0.5 - self.means
        gain = ((self.spectrum + end**2) / (self.spectrum + start**2)).sqrt()
        return (self.means + self.filter(offset, gain)) / (1 + end**2) ** 0.5
