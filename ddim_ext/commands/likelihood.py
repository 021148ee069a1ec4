"""`ddim-ext likelihood`: DDPM's variational bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ddim_ext.core.families.ddpm import require_ddpm
from ddim_ext.core.metrics import standard_error
from ddim_ext.core.noise import generators_for
from ddim_ext.data.sources import open_images
from ddim_ext.evaluation.likelihood import bound_terms
from ddim_ext.io.shards import CachedParts
from ddim_ext.options import LikelihoodOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_unet_sampler
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler


@dataclass
class Likelihood:
    """Bits per dimension. The standard error is over images, and covers the draws of noise and timesteps."""

    bits_per_dim: float
    standard_error: float | None
    prior: float
    denoising: float
    reconstruction: float
    num_images: int
    num_timesteps: int

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3f}"
        return (
            f"{self.bits_per_dim:.3f}{error} bits/dim = prior {self.prior:.5f} + denoising {self.denoising:.3f} "
            f"+ reconstruction {self.reconstruction:.3f} "
            f"({self.num_images} images, {self.num_timesteps} timesteps each)"
        )


@job(LikelihoodOptions)
def likelihood(options: LikelihoodOptions) -> Likelihood:
    """The bound on the images' negative log-likelihood, with the checkpoint's own variance and clipping."""
    processes = Processes(options.device)
    images = open_images(options.dataset_name, options)
    sampler = open_unet_sampler(options.model, options, processes.device)
    pipe = sampler.pipe
    if pipe.autoencoder is not None:
        raise ValueError(f"{options.model} is a latent model, whose bound is not one on pictures")
    require_ddpm(pipe.scheduler.family, "likelihood")
    classes = sampler.classes
    numbers = classes.match(images.labels(options.label_column), images.source) if classes else None
    images.announce(classes, numbers or ())
    scheduler = GeneralizedDDIMScheduler.from_config(
        sampler.model_config, eta=0, sigma_hat=False, set_alpha_to_one=True
    )
    calls = min(options.num_timesteps or len(scheduler), len(scheduler))
    chosen = np.random.default_rng(options.seed).permutation(len(images))[: options.num_images].tolist()

    def measure(indices: Sequence[int]) -> Tensor:
        clean = pipe.to_samples(images.batch(indices, pipe.image_shape).double() / 255)
        labels = pipe.checked_labels(numbers and [numbers[index] for index in indices], len(indices))
        generators = generators_for(options.seed, indices, "likelihood")
        return bound_terms(pipe.network, scheduler, clean, calls, generators, labels, processes.device)

    data = images.identity(images.survey(chosen), options.label_column, numbers) | {"chosen": chosen}
    share, make = processes.share(chosen), partial(sampler.in_batches, work=measure, calls=calls)
    terms = torch.zeros(len(images), 3, dtype=torch.float64)  # summed in one order, however the job was resumed
    with CachedParts(["likelihood", data, sampler.model_settings(), scheduler.options, calls]) as parts:
        for indices, batch in processes.counted("likelihood", parts.complete(share, make), len(share)):
            terms[list(indices)] = batch
        terms = processes.total(terms)[chosen]
    prior, denoising, reconstruction = terms.mean(0).tolist()
    total = prior + denoising + reconstruction
    error = standard_error(terms.sum(1))
    return Likelihood(total, error, prior, denoising, reconstruction, len(chosen), calls)
