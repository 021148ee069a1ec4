"""The zoo's models, each as a plain function with its stock scheduler, and its stock pipeline where it has one.

`train_zoo.py` makes the weights in `zoo/`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from mixtures import Mixture
from safetensors.torch import load_file
from zoo_networks import HORIZON, Judge, Policy, observations

import ddim_ext
from ddim_ext.runtime.network import Network
from ddim_ext.schedulers.stock import run_scheduler

FOLDER = Path(__file__).parent / "zoo"
GUIDANCE = 3.0
NULL_CLASS = 10
CIFAR = "google/ddpm-cifar10-32"
_BATCH = 32


@dataclass
class Model:
    network: Callable[..., torch.Tensor]
    scheduler: Any
    shape: tuple[int, ...]
    conditions: Callable[[int, int], dict[str, torch.Tensor]] = lambda count, seed: {}
    decode: Callable[[torch.Tensor], torch.Tensor] | None = None
    """To pictures on [−1, 1]."""
    is_bounded: bool = False
    pipe: Any = None
    keywords: dict[str, Any] = field(default_factory=dict)
    """What the pipeline is calibrated with."""

    def noise(self, count, seed, shape=None):
        return torch.randn(count, *shape or self.shape, generator=torch.Generator().manual_seed(seed))

    @torch.no_grad()
    def sample(self, scheduler, steps, count, seed, shape=None):
        noise, conditions = self.noise(count, seed, shape), self.conditions(count, seed)
        batches = [slice(first, first + _BATCH) for first in range(0, count, _BATCH)]
        return torch.cat(
            [
                run_scheduler(self.network, scheduler, steps, noise[rows], {k: v[rows] for k, v in conditions.items()})
                for rows in batches
            ]
        )

    def ode(self):
        return ddim_ext.ProbabilityFlowScheduler.from_config(self.scheduler.config)

    def converged(self, count, seed, shape=None):
        return self.sample(self.ode(), min(100, self.ode().most_tuned_steps), count, seed, shape)

    def error(self, samples, converged):
        """Pictures are clamped before anyone sees them."""
        if self.is_bounded and self.decode:
            samples, converged = samples.clamp(-1, 1), converged.clamp(-1, 1)
        return (samples - converged).flatten(1).square().mean(1).sqrt().mean().nan_to_num(torch.inf).item()

    def calibrate(self, steps, **options):
        if self.pipe is not None:
            return ddim_ext.calibrate(self.pipe, steps, **self.keywords, **options)
        function = {"scheduler": self.scheduler, "sample_shape": self.shape, "conditions": self.conditions(200, 12345)}
        return ddim_ext.calibrate(self.network, steps, **function, **options)


def _classes(count, seed):
    return {"labels": torch.arange(count) % NULL_CLASS}


def _guided(predict, null):
    def network(sample, timestep, labels):
        both = torch.cat([torch.full_like(labels, null), labels])
        timesteps = timestep.expand(len(sample)).repeat(2)
        return torch.lerp(*predict(torch.cat([sample] * 2), timesteps, both).chunk(2), GUIDANCE)

    return network


def _decoder(autoencoder):
    return lambda latents: autoencoder.decode(latents / autoencoder.config.scaling_factor).sample


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def pixel_model(name):
    pipe = _quiet(diffusers.DDPMPipeline.from_pretrained(FOLDER / name))
    return Model(
        Network(pipe.unet, "fp32"), pipe.scheduler, (1, 16, 16), decode=lambda x: x, is_bounded=True, pipe=pipe
    )


def v_conditional():
    model = pixel_model("v-conditional")
    model.network, model.conditions, model.pipe = _guided(model.network, NULL_CLASS), _classes, None
    return model


def latent():
    pipe = _quiet(diffusers.LDMPipeline.from_pretrained(FOLDER / "latent"))
    return Model(Network(pipe.unet, "fp32"), pipe.scheduler, (4, 8, 8), decode=_decoder(pipe.vqvae), pipe=pipe)


def prompts(labels):
    """What `StableDiffusion3Pipeline` takes in place of text, for these classes."""
    columns = load_file(FOLDER / "flow-transformer" / "prompts.safetensors")
    return {name: column[labels % len(column)] for name, column in columns.items()}


def flow_transformer():
    absent = {f"{part}{number}": None for part in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")}
    pipe = _quiet(diffusers.StableDiffusion3Pipeline.from_pretrained(FOLDER / "flow-transformer", **absent))
    columns = prompts(torch.arange(NULL_CLASS))
    table = torch.cat([columns["pooled_prompt_embeds"], columns["negative_pooled_prompt_embeds"][:1]])
    network = _guided(
        lambda x, t, labels: pipe.transformer(x, table[labels, None], table[labels], t).sample, NULL_CLASS
    )
    keywords = prompts(torch.arange(NULL_CLASS)) | {"guidance_scale": GUIDANCE}
    return Model(network, pipe.scheduler, (4, 8, 8), _classes, _decoder(pipe.vae), pipe=pipe, keywords=keywords)


def dit():
    pipe = _quiet(diffusers.DiTPipeline.from_pretrained(FOLDER / "dit"))
    network = _guided(lambda *inputs: pipe.transformer(*inputs).sample, 1000)
    keywords = {"class_labels": list(range(NULL_CLASS)), "guidance_scale": GUIDANCE}
    return Model(network, pipe.scheduler, (4, 8, 8), _classes, _decoder(pipe.vae), pipe=pipe, keywords=keywords)


def policy():
    def conditions(count, seed):
        return {"obs": observations(count, torch.Generator().manual_seed(seed))}

    scheduler = diffusers.DDPMScheduler.from_pretrained(FOLDER / "policy")
    return Model(Policy.from_pretrained(FOLDER / "policy"), scheduler, (HORIZON, 2), conditions, is_bounded=True)


def exact(scheduler, shape, **data):
    mixture = Mixture(shape, **data)
    return Model(lambda sample, timestep: mixture(sample, timestep).sample, scheduler, shape)


def video():
    scheduler = diffusers.UniPCMultistepScheduler(
        use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=3.0
    )
    return exact(scheduler, (4, 5, 12, 16), variance=0.7, prediction_type="flow_prediction")


def volume():
    return exact(diffusers.DDPMScheduler(clip_sample=False), (1, 12, 16, 12), variance=0.2, slope=1.6)


def cifar_flow():
    """A DDPM network is a flow by a change of variables."""
    pipe = diffusers.DDPMPipeline.from_pretrained(CIFAR)
    unet, ddpm = Network(pipe.unet), ddim_ext.ProbabilityFlowScheduler.from_config(pipe.scheduler.config).family

    def network(sample, timestep):
        share = timestep.flatten()[:1].double() / 1000
        sigma_bar = share / (1 - share)
        # This network's x̂₀ is poor near its top, where a real flow's is not. There it fades as an exact one would.
        trusted = sigma_bar.clamp(ddpm.sigma_bar_range[0], 40)
        preserving = sample / torch.hypot(share, 1 - share).item()
        noise = unet(preserving, ddpm.grid_at(trusted).float())
        clean = (preserving * (1 + trusted.item() ** 2) ** 0.5 - trusted.item() * noise) * min(1, 40 / sigma_bar.item())
        return (sample - clean) / share.item()

    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return Model(network, scheduler, (3, 32, 32), decode=lambda x: x, is_bounded=True)


def judge():
    return Judge.from_pretrained(FOLDER / "judge")


_PIXEL_MODELS = ("epsilon-linear", "epsilon-linear-brief", "epsilon-cosine", "epsilon-cosine-brief", "flow-unet", "edm")
MODELS = {
    **{name: partial(pixel_model, name) for name in _PIXEL_MODELS},
    "v-conditional": v_conditional,
    "latent": latent,
    "dit": dit,
    "flow-transformer": flow_transformer,
    "policy": policy,
    "video": video,
    "volume": volume,
    "cifar-flow": cifar_flow,
}
