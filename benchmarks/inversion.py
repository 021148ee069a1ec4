"""Round-trip MSE on real images, beside stock DDIM inversion at the same calls each way.

python benchmarks/inversion.py MODEL DATA
"""

import torch
import tyro
from diffusers import DDIMInverseScheduler, DDIMScheduler

from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.data.sources import open_images
from ddim_ext.io.reports import markdown_table
from ddim_ext.runtime.devices import pick_device
from ddim_ext.schedulers.stock import run_scheduler


@torch.no_grad()
def main(
    model: tyro.conf.Positional[str],
    data: tyro.conf.Positional[str],
    calls: tuple[int, ...] = (10, 50),
    num_images: int = 8,
    first_image: int = 1000,
) -> None:
    pipe = GeneralizedDDIMPipeline.from_pretrained(model).to(pick_device())
    pipe.set_progress_bar_config(disable=True)
    images = (
        open_images(data).batch(range(first_image, first_image + num_images), pipe.image_shape).to(pipe.device) / 255
    )
    rows = []
    for count in calls:
        ours = pipe(latents=pipe.invert(images, count), num_inference_steps=count, output_type="pt").images
        state = pipe.to_samples(images)
        for stock_class in (DDIMInverseScheduler, DDIMScheduler):
            scheduler = stock_class.from_config(pipe.scheduler.config, clip_sample=False)
            state = run_scheduler(pipe.network, scheduler, count, state)
        errors = [(each - images).square().mean().item() for each in (ours, pipe.to_images(state))]
        rows.append({"calls": count, "ours": errors[0], "stock": errors[1], "ratio": errors[0] / errors[1]})
    print(markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
