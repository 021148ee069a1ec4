"""`ddim-ext likelihood`: DDPM's variational bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ddim_ext.core import bound, grids, process
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.jobs.images import open_images
from ddim_ext.jobs.parts import CachedParts
from ddim_ext.jobs.processes import Processes
from ddim_ext.jobs.sampler import Sampler
from ddim_ext.options import LikelihoodOptions, job
from ddim_ext.sampling import NetworkCall
from ddim_ext.schedulers.base import LEARNED_VARIANCES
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
    images = open_images(options.dataset_name, options.image_column, options.split)
    sampler = Sampler(options.model, options, processes.device)
    pipe = sampler.pipe
    labels = torch.tensor(images.labels(options.label_column, pipe.num_classes)) if pipe.num_classes else None
    scheduler = GeneralizedDDIMScheduler.from_config(
        sampler.model_config, eta=0, sigma_hat=False, set_alpha_to_one=True
    )
    calls = min(options.num_timesteps or len(scheduler), len(scheduler))
    chosen = np.random.default_rng(options.seed).permutation(len(images))[: options.num_images].tolist()

    def measure(indices: Sequence[int]) -> Tensor:
        clean = pipe.to_samples(images.batch(indices, pipe.image_shape).double() / 255)
        classes = pipe.checked_labels(None if labels is None else labels[list(indices)], len(indices))
        generators = generators_for(options.seed, indices, "likelihood")
        return bound_terms(pipe.network, scheduler, clean, calls, generators, classes, processes.device)

    data = {
        "images": images.survey(chosen).digest,
        "labels": None if labels is None else labels.tolist(),
        "chosen": chosen,
    }
    share, make = processes.share(chosen), partial(sampler.in_batches, work=measure, calls=calls)
    sums = torch.zeros(4, dtype=torch.float64)
    with CachedParts(["likelihood", data, sampler.model_settings(), scheduler.model_options, calls]) as parts:
        for _, terms in processes.counted("likelihood", parts.complete(share, make), len(share)):
            sums += torch.cat([terms.sum(0), terms.sum(1).square().sum()[None]])
        prior, denoising, reconstruction, mean_square = (processes.total(sums) / len(chosen)).tolist()
    total = prior + denoising + reconstruction
    error = math.sqrt(max(0, mean_square - total**2) / (len(chosen) - 1)) if len(chosen) > 1 else None
    return Likelihood(total, error, prior, denoising, reconstruction, len(chosen), calls)


@torch.no_grad()
def bound_terms(
    network: NetworkCall,
    scheduler: GeneralizedDDIMScheduler,
    clean: Tensor,
    calls: int,
    generators: list[torch.Generator],
    labels: Tensor | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Each float64 image's prior, denoising and reconstruction terms, from `calls` timesteps.

    One timestep is drawn from each stratum and weighted by the stratum's size. Strata are narrowest
    at low noise, where the bound has most of its mass, and hold one timestep each when `calls` is T.
    """
    total, top = len(scheduler), scheduler.levels.at(-1)
    shares = torch.arange(calls - 1, -1, -1, dtype=torch.float64) / calls
    edges = [*grids.distinct((shares**3 * total).long(), total).flip(0).tolist(), total]
    edges[1] = 1  # the reconstruction term is a stratum of its own

    terms = torch.zeros(len(clean), 3, dtype=torch.float64)
    terms[:, 0] = bound.gaussian_kl(top.alpha * clean, top.sigma**2, torch.ones(()))
    for low, high in pairwise(edges):
        timesteps = torch.cat([torch.randint(low, high, (1,), generator=each) for each in generators])
        noisy = scheduler.add_noise(clean, draw_noise(generators, clean.shape[1:]), timesteps)
        output = network(noisy.float().to(device), timesteps.to(device), labels).cpu().double()
        estimate = scheduler.estimate_clean(output, timesteps, noisy)
        variance = _model_variance(scheduler, output[:, clean.shape[1] :], timesteps)
        if low == 0:
            terms[:, 2] = bound.discretised_surprise(clean, estimate, variance)
        else:
            true_mean, true_variance = scheduler.posterior(clean, noisy, timesteps, eta=1)
            model_mean = scheduler.posterior(estimate, noisy, timesteps, eta=1)[0]
            terms[:, 1] += (high - low) * bound.gaussian_kl(model_mean - true_mean, true_variance, variance)
    return terms


def _model_variance(scheduler: GeneralizedDDIMScheduler, spread: Tensor, timesteps: Tensor) -> Tensor:
    kind = scheduler.config.variance_type
    later = timesteps.clamp(min=1)  # β̃ is zero at the first timestep, so that takes the second's
    small = process.posterior(scheduler.level_at(later), scheduler.level_at(later - 1), eta=1).std ** 2
    large = process.transition_std(scheduler.level_at(timesteps), scheduler.level_at(timesteps - 1)) ** 2
    if kind in LEARNED_VARIANCES and spread.numel():
        return process.learned_variance(kind, spread, *(process.per_sample(each, spread) for each in (small, large)))
    return process.per_sample(large.where(timesteps > 0, small) if kind.startswith("fixed_large") else small, spread)
