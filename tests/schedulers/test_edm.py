"""Our schedulers on EDM models."""

import diffusers
import pytest
import torch
from diffusers import EDMEulerScheduler
from helpers import generator, rmse, solve
from mixtures import Mixture
from pipelines import built

from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.schedulers.config import public_items


@pytest.mark.parametrize("name", ["StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"])
@pytest.mark.parametrize(
    "options",
    [{}, {"prediction_type": "v_prediction", "sigma_data": 1.0, "rho": 5.0}, {"sigma_schedule": "exponential"}],
    ids=str,
)
def test_euler_equals_stock(name, options):
    stock = EDMEulerScheduler(**options)
    run, ode = built(name, stock)[0], ProbabilityFlowScheduler.from_config(stock.config, solver="euler")
    for ours in (ode, GeneralizedDDIMScheduler.from_config(stock.config)):
        torch.testing.assert_close(run(ours, 7), run(stock, 7), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("stock", [EDMEulerScheduler, diffusers.EDMDPMSolverMultistepScheduler])
def test_the_default_solver_reaches_the_closed_form_and_swaps_back(stock):
    model, noise, config = Mixture(components=1, sigma_data=0.7), torch.randn(2, 3, 8, 8), stock(sigma_data=0.7).config
    ours = ProbabilityFlowScheduler.from_config(config)
    assert rmse(solve(model, ours, noise * ours.init_noise_sigma, 40), model.gaussian_flow(noise, 80, 0)) < 1e-3
    assert public_items(config).items() <= public_items(stock.from_config(ours.config).config).items()


def test_ancestral_sampling_draws_from_the_data():
    model = Mixture(components=1, mean=0.3, variance=0.25, slope=0, sigma_data=0.5)
    ours = GeneralizedDDIMScheduler.from_config(EDMEulerScheduler().config, eta=1)
    found = solve(model, ours, torch.randn(64, 3, 8, 8) * ours.init_noise_sigma, 400, generator=generator(1))
    assert (found.mean().item(), found.std().item()) == pytest.approx((0.3, 0.5), abs=0.02)


def test_a_consistency_model_is_refused():
    with pytest.raises(ValueError, match="cannot honour"):
        ProbabilityFlowScheduler.from_config(diffusers.CMStochasticIterativeScheduler().config)
