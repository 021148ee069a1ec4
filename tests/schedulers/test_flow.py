"""Our schedulers on flow-matching models, in the stock pipelines."""

import diffusers
import pytest
import torch
import zoo
from diffusers import FlowMatchEulerDiscreteScheduler as Euler
from helpers import generator, rmse, solve
from mixtures import Mixture
from pipelines import FLUX, WAN, built

from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.schedulers.config import public_items

HOSTS = {
    **{f"StableDiffusion3{form}Pipeline": {"shift": 3.0} for form in ("", "Img2Img", "Inpaint")},
    **{f"Flux{form}Pipeline": FLUX for form in ("", "Img2Img", "Inpaint")},
    "WanPipeline": {"shift": 5.0},
}
LEVELS = [
    {},
    {"shift": 3.0},
    {"shift": 3.0, "shift_terminal": 0.1},
    {"shift": 2.0, "invert_sigmas": True},
    {"use_dynamic_shifting": True},
    {"use_dynamic_shifting": True, "time_shift_type": "linear", "shift_terminal": 0.02},
    {"num_train_timesteps": 500, "shift": 6.0},
]
STOCK = [
    Euler(shift=3.0),
    Euler(**FLUX),
    diffusers.FlowMatchHeunDiscreteScheduler(shift=2.0),
    diffusers.UniPCMultistepScheduler(**WAN),
    diffusers.DPMSolverMultistepScheduler(**WAN, solver_order=3),
]


def first_order(config):
    return ProbabilityFlowScheduler.from_config(config, solver="euler"), GeneralizedDDIMScheduler.from_config(config)


@pytest.mark.parametrize("name", HOSTS)
def test_euler_equals_stock(name):
    stock = Euler(**HOSTS[name])
    run = built(name, stock)[0]
    for ours in first_order(stock.config):
        torch.testing.assert_close(run(ours, 7), run(stock, 7), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", HOSTS)
def test_the_default_solver_has_stocks_limit(name):
    stock = Euler(**HOSTS[name])
    run = built(name, stock)[0]
    limit = run(stock, 200)
    assert rmse(run(ProbabilityFlowScheduler.from_config(stock.config), 200), limit) < rmse(run(stock, 10), limit) / 5


@pytest.mark.parametrize("sigmas", [None, torch.linspace(1, 0.1, 10).tolist()], ids=["its own grid", "Flux's grid"])
def test_from_a_picture_it_begins_where_stock_does_and_ends_nearer(sigmas):
    stock = Euler(shift=3.0)
    run, _, keywords = built("StableDiffusion3Img2ImgPipeline", stock)
    ours, model = ProbabilityFlowScheduler.from_config(stock.config), zoo.flow_transformer()
    keywords |= zoo.prompts(torch.arange(16) % 10) | {"image": model.converged(16, 1).roll(1, 0)}
    found, plain = (run(each, 10, sigmas=sigmas) for each in (ours, stock))
    assert ours.timesteps[4].item() == pytest.approx(stock.timesteps[4].item())
    share = stock.sigmas[4].item()
    truth = run(stock, 200, strength=1.0, sigmas=torch.linspace(share / (3 - 2 * share), 0.002, 200).tolist())
    assert rmse(found, truth) < rmse(plain, truth)


@pytest.mark.parametrize("options", LEVELS, ids=str)
@pytest.mark.parametrize("grid", [{"num_inference_steps": 6}, {"sigmas": [1.0, 0.7, 0.2, 0.1]}], ids=str)
def test_each_key_that_changes_the_levels_is_honoured(options, grid):
    stock, (output, sample) = Euler(**options), torch.randn(2, 2, 3, 4).double()
    for ours in first_order(stock.config):
        for each in (ours, stock):
            each.set_timesteps(**grid, mu=0.8)
        torch.testing.assert_close(ours.sigmas, stock.sigmas, atol=1e-5, rtol=0)
        for own, theirs in zip(ours.timesteps, stock.timesteps, strict=True):
            assert own.item() == pytest.approx(theirs.item(), abs=1e-2)
            steps = ours.step(output, own, sample), stock.step(output, theirs, sample)
            torch.testing.assert_close(*(each.prev_sample for each in steps), atol=1e-5, rtol=0)


@pytest.mark.parametrize("key", ["use_karras_sigmas", "use_exponential_sigmas", "stochastic_sampling"])
def test_a_key_that_is_not_honoured_is_refused_by_name(key):
    with pytest.raises(ValueError, match=f"cannot honour {key}"):
        ProbabilityFlowScheduler.from_config(Euler(**{key: True}).config)


def test_a_dynamic_shift_needs_mu():
    with pytest.raises(ValueError, match="mu, which use_dynamic_shifting needs"):
        ProbabilityFlowScheduler.from_config(Euler(**FLUX).config).set_timesteps(4)


@pytest.mark.parametrize("stock", STOCK, ids=lambda stock: type(stock).__name__)
@pytest.mark.parametrize("ours", [ProbabilityFlowScheduler, GeneralizedDDIMScheduler])
def test_a_swap_back_restores_the_models_own_config(stock, ours, tmp_path):
    swapped = ours.from_config(stock.config)
    swapped.save_pretrained(tmp_path)
    for each in (swapped, ours.from_pretrained(tmp_path)):
        back = public_items(type(stock).from_config(each.config).config)
        assert {key: back[key] for key in public_items(stock.config)} == public_items(stock.config)
        assert back.get("use_flow_sigmas") == stock.config.get("use_flow_sigmas")  # which Flux acts on


@pytest.mark.parametrize("stock", [STOCK[0], *STOCK[2:]], ids=lambda stock: type(stock).__name__)
def test_every_kind_of_config_solves_the_same_ode(stock):
    model, noise = Mixture(components=1, mean=0.3, prediction_type="flow_prediction"), torch.randn(2, 3, 8, 8)
    found = solve(model, ProbabilityFlowScheduler.from_config(stock.config), noise, 40)
    assert rmse(found, model.gaussian_flow(noise, 1e9, 0)) < 1e-3


@pytest.mark.parametrize("eta", [0, 0.5, 1])
def test_every_eta_draws_from_the_data(eta):
    model = Mixture(components=1, mean=0.3, variance=0.25, slope=0, prediction_type="flow_prediction")
    scheduler, noise = GeneralizedDDIMScheduler.from_config(Euler().config, eta=eta), torch.randn(64, 3, 8, 8)
    first, second = (solve(model, scheduler, noise, 200, generator=generator(seed)) for seed in (1, 2))
    assert (first.mean().item(), first.std().item()) == pytest.approx((0.3, 0.5), abs=0.02)
    assert first.equal(second) == (eta == 0)


def test_eta_one_is_ddpm_by_a_change_of_variables():
    ddpm, (clean, sample, noise) = GeneralizedDDIMScheduler(eta=1, prediction_type="sample"), torch.randn(3, 2, 5)
    ddpm.set_timesteps(timesteps=[600, 300])
    flow, shares = GeneralizedDDIMScheduler(eta=1, shift=1.0), ddpm.sigmas / (1 + ddpm.sigmas)
    flow.set_timesteps(sigmas=shares)
    norms = torch.hypot(shares, 1 - shares)
    found = flow.step(
        (norms[0] * sample - clean) / shares[0], flow.timesteps[0], norms[0] * sample, variance_noise=noise
    )
    torch.testing.assert_close(found[0] / norms[1], ddpm.step(clean, 600, sample, variance_noise=noise)[0])
