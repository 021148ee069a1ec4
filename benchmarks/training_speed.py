"""Training images a second, beside the loop of diffusers' `train_unconditional.py` with its defaults and EMA.

python benchmarks/training_speed.py MODEL DATA --train_batch_size 16 --updates 20
"""

import tempfile
import time
from pathlib import Path

import datasets
import torch
import torch.nn.functional as F
import tyro
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffusers import DDPMScheduler, EMAModel
from diffusers.optimization import get_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchvision import transforms

import ddim_ext
from ddim_ext.checkpoints import Checkpoint

_WARM_UP = 2


def stock_loop(model: str, data: str, batch_size: int, updates: int) -> None:
    unet, scheduler, accelerator = Checkpoint(model).load_unet().train(), DDPMScheduler(), Accelerator()
    side, mode = unet.config.sample_size, "L" if unet.config.in_channels == 1 else "RGB"
    prepare = transforms.Compose(
        [
            transforms.Resize(side),
            transforms.RandomCrop(side),
            transforms.ToTensor(),
            transforms.Normalize([0.5], [0.5]),
        ]
    )
    dataset = datasets.load_dataset(data, split="train")
    column = next(name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image))
    dataset.set_transform(lambda rows: {"input": [prepare(image.convert(mode)) for image in rows[column]]})
    loader = torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)
    optimizer, ema = torch.optim.AdamW(unet.parameters(), 1e-4), EMAModel(unet.parameters())
    rates = get_scheduler("cosine", optimizer, num_warmup_steps=500, num_training_steps=updates)
    unet, optimizer, loader, rates = accelerator.prepare(unet, optimizer, loader, rates)
    ema.to(accelerator.device)
    for _, batch in zip(range(updates), loader, strict=False):
        clean = batch["input"]
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=clean.device)
        loss = F.mse_loss(unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample, noise)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        loss.item()  # the script logs it on every update
    AcceleratorState._reset_state()


def our_loop(model: str, data: str, batch_size: int, updates: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ddim_ext.train(data, updates, model, train_batch_size=batch_size, output_dir=Path(folder))


def main(
    model: tyro.conf.Positional[str], data: tyro.conf.Positional[str], train_batch_size: int = 16, updates: int = 20
) -> None:
    rates = []
    for loop in (stock_loop, our_loop):
        times: list[float] = []
        hook = register_optimizer_step_post_hook(lambda *_, times=times: times.append(time.perf_counter()))
        loop(model, data, train_batch_size, _WARM_UP + updates)
        hook.remove()
        rates.append(train_batch_size * updates / (times[-1] - times[_WARM_UP - 1]))
    print(f"images a second: stock {rates[0]:.1f}, ours {rates[1]:.1f}, ratio {rates[1] / rates[0]:.2f}")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
