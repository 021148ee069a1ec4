"""DDPM's variational bound for each image, estimated from a few timesteps."""

from itertools import pairwise

import torch
from torch import Tensor

from ddim_ext.core import bound, process
from ddim_ext.core.denoiser import NetworkCall
from ddim_ext.core.families.ddpm import LEARNED_VARIANCES, distinct
from ddim_ext.core.noise import draw_noise
from ddim_ext.core.tensors import per_sample
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler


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
    total, top = len(scheduler), scheduler.level_at(len(scheduler) - 1)
    shares = torch.arange(calls - 1, -1, -1, dtype=torch.float64) / calls
    edges = [*distinct((shares**3 * total).long(), total).flip(0).tolist(), total]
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
            terms[:, 2] = bound.discretised_gaussian_nll(clean, estimate, variance)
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
        return process.learned_variance(kind, spread, *(per_sample(each, spread) for each in (small, large)))
    return per_sample(large.where(timesteps > 0, small) if kind.startswith("fixed_large") else small, spread)
