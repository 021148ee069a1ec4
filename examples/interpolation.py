"""Invert two images and move between them: `python examples/interpolation.py [MODEL]`."""

import sys

import torch
from diffusers.utils import make_image_grid

from ddim_ext import GeneralizedDDIMPipeline

pipe = GeneralizedDDIMPipeline.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
first, last = pipe(batch_size=2, generator=torch.Generator().manual_seed(0)).images  # any two Pillow images will do

frames = pipe.interpolate(first, last, num_frames=8)
make_image_grid(frames, rows=1, cols=len(frames)).save("interpolation.png")
