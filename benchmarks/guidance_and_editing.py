"""Guidance, inpainting and image-to-image, beside the stock ways. Run `guidance` on an otherwise idle machine.

python benchmarks/guidance_and_editing.py guidance out/conditional
python benchmarks/guidance_and_editing.py inpainting zalando-datasets/fashion_mnist uoft-cs/cifar10
python benchmarks/guidance_and_editing.py image-to-image zalando-datasets/fashion_mnist uoft-cs/cifar10
"""

from functools import partial
from pathlib import Path

import torch
import tyro
import zoo
from diffusers import DDIMScheduler, RePaintPipeline, RePaintScheduler
from speed import in_turns
from train_zoo import garments
from tyro.conf import Positional

from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.core.metrics import kernel_distance, mean_with_error, pixel_error
from ddim_ext.data.sources import open_images
from ddim_ext.io import pixels
from ddim_ext.io.reports import labelled_rows, markdown_table

SEED = 2027  # nothing was tuned on it, or on these pictures


def generator():
    return torch.Generator().manual_seed(SEED)


def loaded(model, precision="auto"):
    pipe = GeneralizedDDIMPipeline.from_pretrained(model, precision=precision)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def real_images(model, fashion_mnist, cifar10, count):
    if model == zoo.CIFAR:
        return open_images(cifar10).batch(range(16), (3, 32, 32)) / 255
    return garments(fashion_mnist, 16, "test")[0][-count:] / 2 + 0.5


@torch.no_grad()
def guidance(model: Positional[str]) -> None:
    """For a class-conditional model of Fashion-MNIST at 16 pixels."""
    pipe, labels, rows = loaded(model), torch.arange(1000) % 10, []
    for scale in (1, 2, 3, 5):
        images = pipe(None, 10, generator(), None, labels, "pt", guidance_scale=scale).images
        right, error = mean_with_error((zoo.judge()(2 * images - 1).argmax(1) == labels).float())
        rows.append({"scale": scale, "right": right, "right_standard_error": error})
    print(markdown_table(rows))
    for size in (1, 16, 64):
        plain, guided = (partial(pipe, size, 10, class_labels=0, guidance_scale=scale) for scale in (1, 3))
        times = in_turns({"plain": plain, "guided": guided}, 10)
        print(f"batch {size}: a guided call takes {times['guided'] / times['plain']:.2f} plain ones")


@torch.no_grad()
def inpainting(fashion_mnist: Positional[str], cifar10: Positional[str], output_dir: Path = Path("out/edits")) -> None:
    """The right half of each picture is repainted. A seam is the mean step in value across its border."""
    rows, features = [], zoo.judge().features
    reference = features(garments(fashion_mnist, 16, "test")[0][:4000])
    output_dir.mkdir(parents=True, exist_ok=True)
    for model in (zoo.FOLDER / "epsilon-linear", zoo.CIFAR):
        pipe, real = loaded(model), real_images(model, fashion_mnist, cifar10, 640)
        half = real.shape[-1] // 2
        mask = (torch.arange(2 * half) >= half).expand(len(real), 1, 2 * half, -1)
        stock = RePaintPipeline(pipe.unet, RePaintScheduler())
        stock.set_progress_bar_config(disable=True)
        filled = {"real": real}
        filled["ours, 20 calls"] = pipe(None, 20, generator(), None, None, "pt", image=real, mask_image=mask).images
        for eta in (1.0, 0.0):
            jumps = {"num_inference_steps": 50, "jump_length": 5, "jump_n_sample": 5}
            images = stock(2 * real - 1, (~mask).float(), eta=eta, generator=generator(), output_type="np", **jumps)[0]
            calls = 1 + (stock.scheduler.timesteps.diff() < 0).sum().item()
            filled[f"RePaint, eta {eta:g}, {calls} calls"] = torch.from_numpy(images).permute(0, 3, 1, 2)
        for name, images in filled.items():
            seam = mean_with_error((images[..., half] - images[..., half - 1]).abs().mean((1, 2)))
            kid = kernel_distance(features(2 * images - 1), reference) if model != zoo.CIFAR else None
            rows.append(
                {"model": Path(model).name, "fill": name, "seam": seam[0], "seam_standard_error": seam[1]}
                | {"kid": kid and 1000 * kid[0], "kid_standard_error": kid and 1000 * kid[1]}
            )
        sheet = labelled_rows({name: pixels.quantize(images[:16]) for name, images in filled.items()})
        sheet.save(output_dir / f"{Path(model).name}.png")
    print(markdown_table(rows))


@torch.no_grad()
def image_to_image(fashion_mnist: Positional[str], cifar10: Positional[str]) -> None:
    """The error to the converged ODE from the same noised picture. Both samplers spend all their calls below it."""
    rows = []
    for model in (zoo.FOLDER / "epsilon-linear", zoo.FOLDER / "epsilon-cosine", zoo.CIFAR):
        pipe, real = loaded(model, "fp32"), real_images(model, fashion_mnist, cifar10, 64)
        ode = pipe.scheduler
        stock = DDIMScheduler(trained_betas=ode.betas.tolist(), num_train_timesteps=len(ode))
        for strength in (0.25, 0.5, 0.75):
            found = []
            for pipe.scheduler, calls in ((ode, 40), (ode, 5), (stock, 10)):
                found.append(2 * pipe(None, calls, generator(), None, None, "pt", image=real, strength=strength).images)
            errors = {"ours, 5": pixel_error(found[1], found[0]), "stock DDIM, 10": pixel_error(found[2], found[0])}
            rows.append({"model": Path(model).name, "strength": strength} | errors)
    print(markdown_table(rows))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"guidance": guidance, "inpainting": inpainting, "image-to-image": image_to_image}
    )
