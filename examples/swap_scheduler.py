"""Swap the scheduler of a stock pipeline: `python examples/swap_scheduler.py [MODEL]`."""

import sys

import torch
from diffusers import DDPMPipeline
from diffusers.utils import make_image_grid

from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler

pipe = DDPMPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
config = pipe.scheduler.config

images = []
for scheduler in (
    pipe.scheduler,
    GeneralizedDDIMScheduler.from_config(config, eta=0.5),
    ProbabilityFlowScheduler.from_config(config),
):
    pipe.scheduler = scheduler
    images += pipe(batch_size=6, num_inference_steps=10, generator=torch.Generator().manual_seed(0)).images
make_image_grid(images, rows=3, cols=6).save("swap_scheduler.png")
