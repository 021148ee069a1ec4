"""Each feature as people write it with stock libraries, in float32. `features.py` times these beside ours."""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDIMInverseScheduler, DDIMPipeline, DDPMScheduler, EMAModel
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

_TO_SAMPLE = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])


def _pipeline(case):
    pipe = DDIMPipeline.from_pretrained(case.model).to(case.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _batches(case, shuffle=False):
    def load(paths):
        return torch.stack([_TO_SAMPLE(Image.open(path).convert("RGB")) for path in paths])

    paths = sorted(Path(case.data).iterdir())
    loader = torch.utils.data.DataLoader(paths, case.batch, shuffle, collate_fn=load)
    return (batch.to(case.device) for batch in loader)


def _noise(case, count):
    return torch.randn(count, 3, case.side, case.side, device=case.device)


@torch.no_grad()
def _follow(pipe, scheduler, sample, timesteps):
    for timestep in timesteps:
        sample = scheduler.step(pipe.unet(sample, timestep).sample, timestep, sample).prev_sample
    return sample


def _solve(pipe, scheduler, sample, calls):
    scheduler.set_timesteps(calls)
    return _follow(pipe, scheduler, sample, scheduler.timesteps)


def _pictures(pipe, samples):
    return pipe.numpy_to_pil((samples / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy())


def _decode(pipe, latents, case, calls):
    return _pictures(
        pipe, torch.cat([_solve(pipe, pipe.scheduler, batch, calls) for batch in latents.split(case.batch)])
    )


def sample(case):
    pipe = _pipeline(case)
    for first in range(0, case.images, case.batch):
        images = pipe(min(case.batch, case.images - first), num_inference_steps=case.calls).images
        for index, image in enumerate(images, first):
            image.save(f"{index}.png")


def edit(case):
    """Image to image at half strength, which stock gives half of its steps."""
    pipe, names = _pipeline(case), itertools.count()
    pipe.scheduler.set_timesteps(2 * case.calls)
    timesteps = pipe.scheduler.timesteps[case.calls :]
    for clean in _batches(case):
        sample = _follow(
            pipe, pipe.scheduler, pipe.scheduler.add_noise(clean, torch.randn_like(clean), timesteps[:1]), timesteps
        )
        for image in _pictures(pipe, sample):
            image.save(f"{next(names)}.png")


def invert(case):
    pipe = _pipeline(case)
    inverse = DDIMInverseScheduler.from_config(pipe.scheduler.config)
    latents = torch.cat([_solve(pipe, inverse, batch, case.calls) for batch in _batches(case)])
    save_file({"latents": latents.contiguous()}, "latents.safetensors")
    for index, image in enumerate(_decode(pipe, latents[:16], case, case.calls)):
        image.save(f"{index}.png")


def interpolate(case):
    (start, end), shares = _noise(case, 2), torch.linspace(0, 1, case.images, device=case.device)[:, None, None, None]
    angle = torch.cosine_similarity(start.flatten(), end.flatten(), dim=0).acos()
    latents = (((1 - shares) * angle).sin() * start + (shares * angle).sin() * end) / angle.sin()
    first, *rest = _decode(_pipeline(case), latents, case, case.calls)
    first.save("animation.gif", save_all=True, append_images=rest + rest[-2::-1])


def calibrate(case):
    """Stock has no such feature, so this only makes as many network calls."""
    _decode(_pipeline(case), _noise(case, case.calibration_calls // 20), case, 20)


def evaluate(case):
    import torch_fidelity

    weights = {"feature_extractor_weights_path": case.inception_weights} if case.inception_weights else {}
    measures = {"fid": True, "kid": True, "prc": True, "feature_extractor": "inception-v3-compat"}
    sizes = {"batch_size": case.batch, "kid_subset_size": min(case.images, case.reference_images)}
    on_cuda = case.device.startswith("cuda")
    torch_fidelity.calculate_metrics(
        input1=case.data, input2=case.reference, cuda=on_cuda, **measures, **sizes, **weights
    )


@torch.no_grad()
def likelihood(case):
    """The bound's denoising terms, as a weighted error in the noise."""
    pipe = _pipeline(case)
    scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
    weights, total = (scheduler.betas / (2 * scheduler.alphas * (1 - scheduler.alphas_cumprod))).to(case.device), 0
    for clean in _batches(case):
        for _ in range(case.calls):
            noise, timesteps = torch.randn_like(clean), torch.randint(len(scheduler), (len(clean),), device=case.device)
            output = pipe.unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
            total += (weights[timesteps] @ (output - noise).square().mean((1, 2, 3))).item()


def sweep(case):
    import matplotlib.pyplot as plt

    pipe, noise = _pipeline(case), _noise(case, case.images)
    converged = _solve(pipe, pipe.scheduler, noise[:1], 100)
    images = torch.cat([_solve(pipe, pipe.scheduler, batch, case.calls) for batch in noise.split(case.batch)])
    plt.plot([case.calls], [F.mse_loss(images[:1], converged).sqrt().item()])
    plt.savefig("plot.png")


def _fit(pipe, case, loss_of):
    """The loop of diffusers' `train_unconditional.py`, with its moving average and its closing sample sheet."""
    unet = pipe.unet.train()
    optimizer, ema = torch.optim.AdamW(unet.parameters(), 1e-4), EMAModel(unet.parameters())
    for _, clean in zip(range(case.updates), _batches(case, shuffle=True), strict=False):
        loss = loss_of(clean, torch.randn_like(clean))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        loss.item()  # the script logs it on every update
    torch.save([unet.state_dict(), optimizer.state_dict(), ema.state_dict()], "checkpoint.pt")
    ema.copy_to(unet.eval().parameters())
    pipe.save_pretrained("pipeline")


def train(case):
    pipe = _pipeline(case)

    def loss_of(clean, noise):
        timesteps = torch.randint(len(pipe.scheduler), (len(clean),), device=case.device)
        return F.mse_loss(pipe.unet(pipe.scheduler.add_noise(clean, noise, timesteps), timesteps).sample, noise)

    _fit(pipe, case, loss_of)
    _decode(pipe, _noise(case, 16 if case.side <= 64 else 4), case, 20)


def distill(case):
    """One halving, from 8 steps to 4, and the student's error on one image."""
    pipe, teacher = _pipeline(case), _pipeline(case)
    alpha_bar = torch.cat([pipe.scheduler.alphas_cumprod, torch.ones(1)]).to(case.device)[:, None, None, None]
    alpha, sigma, stride = alpha_bar.sqrt(), (1 - alpha_bar).sqrt(), len(pipe.scheduler) // 8

    def estimate(unet, state, t):
        return (state - sigma[t] * unet(state, t).sample) / alpha[t]

    def loss_of(clean, noise):
        t = torch.randint(1, 5, (len(clean),), device=case.device) * 2 * stride - 1
        state = noisy = alpha[t] * clean + sigma[t] * noise
        with torch.no_grad():
            for start, end in ((t, t - stride), (t - stride, t - 2 * stride)):
                found = estimate(teacher.unet, state, start)
                state = alpha[end] * found + sigma[end] / sigma[start] * (state - alpha[start] * found)
        ratio = sigma[end] / sigma[t]
        target = (state - ratio * noisy) / (alpha[end] - ratio * alpha[t])
        return (((alpha[t] / sigma[t]) ** 2).clamp(min=1) * (estimate(pipe.unet, noisy, t) - target) ** 2).mean()

    _fit(pipe, case, loss_of)
    noise = _noise(case, 1)
    F.mse_loss(_solve(pipe, pipe.scheduler, noise, 4), _solve(teacher, teacher.scheduler, noise, 100)).item()
    _decode(pipe, _noise(case, 16 if case.side <= 64 else 4), case, 4)
