"""Train a small diffusion policy, and calibrate it to four calls: `python examples/policy.py`."""

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.models.embeddings import get_timestep_embedding
from matplotlib.figure import Figure
from torch import nn

from ddim_ext import calibrate

HORIZON = 16
torch.manual_seed(0)


def demonstrations(goals):
    """Paths from the left edge to a goal's height on the right, which pass above or below the centre."""
    share, side = torch.linspace(0, 1, HORIZON), torch.randn_like(goals).sign()
    heights = goals * share + 0.6 * side * (torch.pi * share).sin()
    return torch.stack([(1.8 * share - 0.9).expand_as(heights), heights], dim=-1)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [layer for width in (2 * HORIZON + 33, 256, 256) for layer in (nn.Linear(width, 256), nn.Mish())]
        self.layers = nn.Sequential(*hidden, nn.Linear(256, 2 * HORIZON))

    def forward(self, actions, timestep, goal):
        time = get_timestep_embedding(timestep.expand(len(actions)), 32)
        return self.layers(torch.cat([actions.flatten(1), time, goal], dim=1)).view_as(actions)


policy, goals = Policy(), torch.rand(1000, 1) * 0.6 - 0.3
ddpm = DDPMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2", prediction_type="sample")
optimizer = torch.optim.Adam(policy.parameters(), 2e-3)
for batch in goals.split(100) * 150:
    clean, timesteps = demonstrations(batch), torch.randint(100, (len(batch),))
    optimizer.zero_grad()
    (
        policy(ddpm.add_noise(clean, torch.randn_like(clean), timesteps), timesteps, batch) - clean
    ).square().mean().backward()
    optimizer.step()

calibrated = calibrate(policy, 4, scheduler=ddpm, sample_shape=(HORIZON, 2), conditions={"goal": goals})

figure, noise, ddim = Figure(figsize=(12, 4)), torch.randn(40, HORIZON, 2), DDIMScheduler.from_config(ddpm.config)
for axes, (scheduler, steps) in zip(figure.subplots(1, 3), [(ddim, 4), (ddim, 10), (calibrated, 4)], strict=True):
    scheduler.set_timesteps(steps)
    actions = noise
    for timestep in scheduler.timesteps:  # the loop that lerobot has
        actions = scheduler.step(policy(actions, timestep, goals[:40]).detach(), timestep, actions).prev_sample
    axes.plot(*actions.permute(2, 1, 0))
    axes.set_title(f"{type(scheduler).__name__}, {steps} calls")
figure.savefig("policy.png")
