"""The zoo's two networks that diffusers does not have, and the task that its policy learns."""

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from torch import nn

HORIZON = 16
MODES = (-1, 0, 1)


def observations(count, generator=None):
    """A start on the left and a goal on the right, as (x, y, x, y)."""
    return (torch.rand(count, 4, generator=generator) - 0.5) * 0.6 + torch.tensor([-0.65, 0, 0.65, 0])


def trajectories(observed, modes, widths):
    """From start to goal, below, through or above the middle. Every action lies in [−1, 1]."""
    share = torch.linspace(0, 1, HORIZON)[:, None]
    detour = (modes * widths)[:, None, None] * (torch.pi * share).sin() * torch.tensor([0, 1])
    return observed[:, None, :2].lerp(observed[:, None, 2:], share) + detour


def demonstrations(count):
    observed, modes = observations(count), torch.tensor(MODES)[torch.randint(len(MODES), (count,))]
    return trajectories(observed, modes, 0.5 + 0.2 * torch.rand(count)), observed


def nearest_demonstrations(actions, observed):
    """Each trajectory's RMSE to the nearest that the task has for its observation, and that one's mode."""
    options = torch.cartesian_prod(torch.tensor(MODES).float(), torch.linspace(0.5, 0.7, 41))
    real = torch.stack([trajectories(observed, *option[:, None]) for option in options])
    distances, nearest = (real - actions).square().mean((2, 3)).sqrt().min(0)
    return distances, options[nearest, 0]


class Policy(ModelMixin, ConfigMixin):
    """Predicts ε for a trajectory. Like lerobot's, it is modulated by the observation and takes whole timesteps."""

    @register_to_config
    def __init__(self, width=128, depth=4):
        super().__init__()
        self.context = nn.Sequential(nn.Linear(32 + 4, width), nn.Mish(), nn.Linear(width, width), nn.Mish())
        self.first, self.last = nn.Linear(2 * HORIZON, width), nn.Linear(width, 2 * HORIZON)
        self.films = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Mish(), nn.Linear(width, width)) for _ in range(depth)
        )

    def forward(self, sample, timestep, obs):
        timesteps = torch.as_tensor(timestep).long().expand(len(sample))
        context = self.context(torch.cat([get_timestep_embedding(timesteps, 32), obs], dim=1))
        hidden = self.first(sample.flatten(1))
        for film, block in zip(self.films, self.blocks, strict=True):
            scale, shift = film(context).chunk(2, dim=1)
            hidden = hidden + block(F.layer_norm(hidden, hidden.shape[1:]) * (1 + scale) + shift)
        return self.last(hidden).view_as(sample)


class Judge(ModelMixin, ConfigMixin):
    """Classifies garments. Its features give KID at a thousandth of Inception's cost."""

    @register_to_config
    def __init__(self, width=32):
        super().__init__()
        widths = (1, width, 2 * width, 4 * width)
        self.layers = nn.Sequential(
            *(
                layer
                for before, after, stride in zip(widths, widths[1:], (1, 2, 2), strict=False)
                for layer in (nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU())
            )
        )
        self.head = nn.Linear(4 * width * 4, 10)

    def features(self, images):
        """Of images on [−1, 1], at any size."""
        small = F.interpolate(images, 16, mode="bicubic", antialias=True)
        return F.avg_pool2d(self.layers(small), 2).flatten(1)

    def forward(self, images):
        return self.head(self.features(images))
