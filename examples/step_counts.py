"""The same noises at several step counts: `python examples/step_counts.py [MODEL]`."""

import sys

import torch
from diffusers.utils import make_image_grid

from ddim_ext import GeneralizedDDIMPipeline

pipe = GeneralizedDDIMPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
noise = torch.randn(6, *pipe.image_shape, generator=torch.Generator().manual_seed(0))

rows = [pipe(latents=noise, num_inference_steps=steps).images for steps in (3, 5, 10, 20)]
make_image_grid([image for row in rows for image in row], rows=len(rows), cols=len(noise)).save("step_counts.png")
