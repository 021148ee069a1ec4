"""Guide a model by any loss, such as a classifier's, with gradients through the network. This one asks for a colour."""

import sys

import torch
from diffusers import DDPMPipeline
from diffusers.utils import make_image_grid

from ddim_ext import GeneralizedDDIMScheduler

STRENGTH = 0.05  # of each step's push, as a share of the noise that is left

pipe = DDPMPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
unet, scheduler = pipe.unet.requires_grad_(False), GeneralizedDDIMScheduler.from_config(pipe.scheduler.config, eta=1)


def loss(images):
    """For a classifier, this would be `cross_entropy(classifier(images), wanted)`."""
    return (images.mean((2, 3)) - torch.tensor([0.6, -0.2, -0.6])).square().sum()


generator = torch.Generator().manual_seed(0)
sample = torch.randn(4, 3, unet.config.sample_size, unet.config.sample_size, generator=generator)
scheduler.set_timesteps(20)
for timestep in scheduler.timesteps:
    sample.requires_grad_()
    step = scheduler.step(unet(sample, timestep).sample, timestep, sample, generator=generator)
    (gradient,) = torch.autograd.grad(loss(step.pred_original_sample), sample)
    direction = gradient / gradient.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)
    sample = step.prev_sample.detach() - STRENGTH * scheduler.level_at(timestep).sigma.float() ** 2 * direction

images = pipe.numpy_to_pil((sample / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy())
make_image_grid(images, 1, len(images)).save("loss_guidance.png")
