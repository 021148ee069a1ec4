"""Trains the zoo: a small model of each family, in minutes each on one core, mostly with plain diffusers code.

python benchmarks/train_zoo.py zalando-datasets/fashion_mnist [--names epsilon-linear policy ...]
"""

import copy
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import datasets
import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from diffusers.optimization import get_cosine_schedule_with_warmup
from mixtures import COSINE, SCALED_LINEAR
from PIL import Image
from safetensors.torch import save_file
from tqdm import trange
from zoo import FOLDER, NULL_CLASS
from zoo_networks import Judge, Policy, demonstrations

import ddim_ext

BATCH = 64
GARMENTS = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


@cache
def garments(source, side, split="train"):
    """Images on [−1, 1], and their labels."""
    rows = datasets.load_dataset(source, split=split)
    images = np.stack([image.resize((side, side), Image.Resampling.BICUBIC) for image in rows["image"]])
    return torch.from_numpy(images)[:, None] / 127.5 - 1, torch.tensor(list(rows["label"]))


def draw(*columns, count=BATCH):
    chosen = torch.randint(len(columns[0]), (count,))
    return [column[chosen] for column in columns]


def dropped(labels, null):
    """A tenth become the null class, for guidance."""
    return labels.where(torch.rand(len(labels)) > 0.1, null)


def fit(model, loss, updates, rate=2e-3):
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, updates // 20, updates)
    for _ in (bar := trange(updates, desc=type(model).__name__, mininterval=20)):
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=value.item(), refresh=False)
    return model.eval()


def ddpm_loss(scheduler, clean, predict):
    noise, timesteps = torch.randn_like(clean), torch.randint(len(scheduler), (len(clean),))
    is_velocity = scheduler.config.prediction_type == "v_prediction"
    target = scheduler.get_velocity(clean, noise, timesteps) if is_velocity else noise
    return F.mse_loss(predict(scheduler.add_noise(clean, noise, timesteps), timesteps), target)


def flow_loss(clean, predict, shares):
    noise = torch.randn_like(clean)
    return F.mse_loss(predict(clean.lerp(noise, shares.view(-1, 1, 1, 1)), 1000 * shares), noise - clean)


def unet(side=16, channels=1, widths=(16, 32, 32), **options):
    return diffusers.UNet2DModel(
        sample_size=side,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=widths,
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=None,
        down_block_types=("DownBlock2D",) * len(widths),
        up_block_types=("UpBlock2D",) * len(widths),
        **options,
    )


def epsilon(source, _, updates=2500, **schedule):
    model, scheduler, (images, _) = unet(), diffusers.DDPMScheduler(**schedule), garments(source, 16)
    fit(model, lambda: ddpm_loss(scheduler, *draw(images), lambda x, t: model(x, t).sample), updates)
    return diffusers.DDPMPipeline(model, scheduler)


def brief_run_of_ours(source, _):
    with tempfile.TemporaryDirectory() as folder:
        options = {"model_size": "tiny", "resolution": 16, "prediction_type": "epsilon", "train_batch_size": BATCH}
        ddim_ext.train(source, 500, **options, output_dir=folder)
        return copy.deepcopy(ddim_ext.GeneralizedDDIMPipeline.from_pretrained(folder))


def v_conditional(source, _):
    model = unet(num_class_embeds=NULL_CLASS + 1)
    scheduler = diffusers.DDPMScheduler(prediction_type="v_prediction", **COSINE)

    def loss():
        images, labels = draw(*garments(source, 16))
        return ddpm_loss(scheduler, images, lambda x, t: model(x, t, dropped(labels, NULL_CLASS)).sample)

    return diffusers.DDPMPipeline(fit(model, loss, 2500), scheduler)


def flow_unet(source, _):
    model, (images, _) = unet(), garments(source, 16)
    fit(model, lambda: flow_loss(*draw(images), lambda x, t: model(x, t).sample, torch.rand(BATCH)), 2500)
    return diffusers.DDPMPipeline(model, diffusers.FlowMatchEulerDiscreteScheduler())


def edm(source, _):
    model, scheduler, (images, _) = unet(), diffusers.EDMEulerScheduler(), garments(source, 16)

    def loss():
        (clean,), sigma = draw(images), (1.4 * torch.randn(BATCH, 1, 1, 1) - 0.4).exp()
        noisy = clean + sigma * torch.randn_like(clean)
        output = model(scheduler.precondition_inputs(noisy, sigma), scheduler.precondition_noise(sigma.flatten()))
        weight = sigma**-2 + scheduler.config.sigma_data**-2
        return (weight * (scheduler.precondition_outputs(noisy, output.sample, sigma) - clean) ** 2).mean()

    return diffusers.DDPMPipeline(fit(model, loss, 2500), scheduler)


AUTOENCODER = {
    "in_channels": 1,
    "out_channels": 1,
    "latent_channels": 4,
    "block_out_channels": (8, 16, 32),
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "norm_num_groups": 4,
    "mid_block_add_attention": False,
}


def trained_latents(model, encode, decode, source):
    """Train an autoencoder from 32×32 to 4×8×8, and return latents of unit variance with their labels."""
    images, labels = garments(source, 32)

    def loss():
        (batch,) = draw(images, count=32)
        latents = encode(batch)
        # Noise and a penalty on size keep the latents smooth and of a bounded scale.
        rebuilt = decode(latents + 0.1 * torch.randn_like(latents))
        return F.mse_loss(rebuilt, batch) + 0.003 * latents.square().mean()

    fit(model, loss, 1000, rate=3e-3)
    with torch.no_grad():
        latents = torch.cat([encode(batch) for batch in images[:30_000].split(256)])
    model.register_to_config(scaling_factor=1 / latents.std().item())
    return latents * model.config.scaling_factor, labels[: len(latents)]


def latent(source, _):
    vqvae = diffusers.VQModel(**AUTOENCODER, num_vq_embeddings=4096)
    decode = partial(vqvae.decode, force_not_quantize=True)
    latents, _ = trained_latents(vqvae, lambda x: vqvae.encode(x).latents, lambda z: decode(z).sample, source)
    (codes,) = draw(latents.permute(0, 2, 3, 1).flatten(0, 2), count=4096)
    vqvae.quantize.embedding.weight.data = codes / vqvae.config.scaling_factor
    model = unet(8, 4, (32, 48))
    scheduler = diffusers.DDIMScheduler(**SCALED_LINEAR, clip_sample=False)
    fit(model, lambda: ddpm_loss(scheduler, *draw(latents), lambda x, t: model(x, t).sample), 3000)
    return diffusers.LDMPipeline(vqvae, model, scheduler)


@cache
def kl_latents(source):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(**AUTOENCODER, shift_factor=0.0)
    return vae, *trained_latents(vae, lambda x: vae.encode(x).latent_dist.mean, lambda z: vae.decode(z).sample, source)


def flow_transformer(source, folder):
    vae, *data = kl_latents(source)
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "caption_projection_dim": 64}
    model = diffusers.SD3Transformer2DModel(8, 2, 4, 3, 16, 4, **sizes, out_channels=4, pos_embed_max_size=16)
    prompts = torch.randn(NULL_CLASS + 1, 16)  # a fixed embedding of each class stands for a prompt's
    columns = {}
    for sign, rows in (("", prompts[:NULL_CLASS]), ("negative_", prompts[NULL_CLASS:])):
        columns |= {f"{sign}prompt_embeds": rows[:, None].clone(), f"{sign}pooled_prompt_embeds": rows.clone()}
    save_file(columns, folder / "prompts.safetensors")

    def loss():
        latents, labels = draw(*data)
        prompt = prompts[dropped(labels, NULL_CLASS)]
        shares = (1.3 * torch.randn(BATCH) + 0.4).sigmoid()
        return flow_loss(latents, lambda x, t: model(x, prompt[:, None], prompt, t).sample, shares)

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(fit(model, loss, 4000), scheduler, vae, *[None] * 6)


def dit(source, _):
    vae, *data = kl_latents(source)
    model = diffusers.DiTTransformer2DModel(4, 12, in_channels=4, out_channels=4, num_layers=4, sample_size=8).eval()
    scheduler = diffusers.DDIMScheduler(clip_sample=False)

    def loss():
        latents, labels = draw(*data)
        return ddpm_loss(scheduler, latents, lambda x, t: model(x, t, dropped(labels, 1000)).sample)

    pipe = diffusers.DiTPipeline(fit(model, loss, 4000, rate=3e-3), vae, scheduler)
    pipe.register_to_config(id2label=dict(enumerate(GARMENTS)))
    return pipe


def policy(_, folder):
    model, scheduler = Policy(), diffusers.DDPMScheduler(num_train_timesteps=100, **COSINE)

    def loss():
        actions, observed = demonstrations(256)
        return ddpm_loss(scheduler, actions, partial(model, obs=observed))

    scheduler.save_pretrained(folder)
    return fit(model, loss, 6000)


def judge(source, _):
    model = Judge()

    def loss():
        images, labels = draw(*garments(source, 16), count=128)
        return F.cross_entropy(model(images), labels)

    return fit(model, loss, 2000)


RECIPES = {
    "epsilon-linear": epsilon,
    "epsilon-linear-brief": partial(epsilon, updates=400),
    "epsilon-cosine": partial(epsilon, **COSINE),
    "epsilon-cosine-brief": brief_run_of_ours,
    "v-conditional": v_conditional,
    "latent": latent,
    "flow-transformer": flow_transformer,
    "dit": dit,
    "flow-unet": flow_unet,
    "edm": edm,
    "policy": policy,
    "judge": judge,
}


def main(
    fashion_mnist: tyro.conf.Positional[str],
    names: tuple[str, ...] = tuple(RECIPES),
    output_dir: Path = FOLDER,
) -> None:
    for name in names:
        shutil.rmtree(folder := output_dir / name, ignore_errors=True)
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        # Half precision keeps each file under 1 MiB. diffusers loads it as float32.
        copy.deepcopy(RECIPES[name](fashion_mnist, folder)).to(torch.float16).save_pretrained(folder)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
