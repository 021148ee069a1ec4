import math

import numpy as np
import pytest
import torch
from helpers import generator
from mixtures import Mixture

import ddim_ext
from ddim_ext.evaluation.likelihood import bound_terms


@pytest.mark.parametrize("variance_type", ["fixed_small", "fixed_large"])
@pytest.mark.parametrize("calls", [50, 8])
def test_the_bound_on_an_exact_denoiser_has_its_closed_form(variance_type, calls):
    schedule, v = {"num_train_timesteps": 50, "beta_start": 0.002, "beta_end": 0.1}, 0.04
    model = Mixture(components=1, variance=v, slope=0, **schedule)  # x₀ ~ N(0, v)
    scheduler = ddim_ext.GeneralizedDDIMScheduler(**schedule, variance_type=variance_type)
    clean, generators = v**0.5 * torch.randn(400, 3, 8, 8, dtype=torch.float64), [generator(i + 1) for i in range(400)]
    terms = bound_terms(lambda x, t, _: model(x, t).sample, scheduler, clean, calls, generators)

    beta, alpha_bar = scheduler.betas.double().numpy(), model.alpha_bar.numpy()
    snr = alpha_bar / (1 - alpha_bar)
    mse = v / (1 + v * snr)
    small = beta[1:] * (1 - alpha_bar[:-1]) / (1 - alpha_bar[1:])
    ratio = small / beta[1:] if variance_type == "fixed_large" else np.ones(49)
    prior = (alpha_bar[-1] * (v - 1) - math.log(1 - alpha_bar[-1])) / 2
    denoising = (ratio - 1 - np.log(ratio) + ratio * (snr[:-1] - snr[1:]) * mse[1:]).sum() / 2
    reconstruction = (math.log(2 * math.pi * small[0]) + mse[0] / small[0]) / 2 - math.log(2 / 255)
    assert terms.mean(0).numpy() * math.log(2) == pytest.approx([prior, denoising, reconstruction], rel=0.02)


def test_the_bound_does_not_depend_on_the_batch(conditional_checkpoint, image_folder):
    options = {"num_timesteps": 4, "precision": "fp32"}
    one, many = (ddim_ext.likelihood(conditional_checkpoint, image_folder, batch_size=n, **options) for n in (1, 5))
    assert vars(one) == pytest.approx(vars(many), rel=1e-4)
    assert one.num_images == 12 and 0 < one.standard_error < one.bits_per_dim
