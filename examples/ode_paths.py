"""ODE paths of two-dimensional data, curved in x and nearly straight in x̄ = x / α: `python examples/ode_paths.py`."""

import torch
from matplotlib.figure import Figure

from ddim_ext import ProbabilityFlowScheduler

angles = torch.arange(8) * torch.pi / 4
data = torch.stack([angles.cos(), angles.sin()], dim=1)

scheduler = ProbabilityFlowScheduler(prediction_type="sample", timestep_spacing="trailing")
scheduler.set_timesteps(200)
states = [torch.randn(24, 2, generator=torch.Generator().manual_seed(0))]
for timestep in scheduler.timesteps:
    alpha, sigma = scheduler.level_at(timestep)
    # The exact denoiser: the data's mean, weighted by how likely each point is to have led here.
    clean = (-(torch.cdist(states[-1], alpha * data) ** 2) / (2 * sigma**2)).softmax(dim=1) @ data
    states.append(scheduler.step(clean, timestep, states[-1]).prev_sample)

preserving = torch.stack(states)
exploding = preserving * (1 + scheduler.sigmas**2).sqrt()[:, None, None]
figure = Figure(figsize=(10, 5), layout="constrained")
panels = {"variance preserving: x": (preserving, 3), "variance exploding: x / α": (exploding, 8)}
for axes, (title, (paths, reach)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    axes.plot(paths[..., 0], paths[..., 1], linewidth=1)
    axes.scatter(*data.T, color="black", zorder=3)
    axes.set(title=title, xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
figure.savefig("ode_paths.png")
