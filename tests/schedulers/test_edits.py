"""Programs read and edit a scheduler's attributes, as they do a stock one's."""

import diffusers
import pytest
import torch
from helpers import solve
from mixtures import COSINE, SCALED_LINEAR, Mixture

from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler

pytestmark = pytest.mark.parametrize("ours", [GeneralizedDDIMScheduler, ProbabilityFlowScheduler])


@pytest.mark.parametrize("edit", [{"prediction_type": "v_prediction"}, {"clip_sample": True}, {"beta_end": 0.01}])
def test_an_edit_to_the_config_holds_at_the_same_step_count(ours, edit, tmp_path):
    scheduler, model, noise = ours(), Mixture(variance=1.0), torch.randn(2, 3, 8, 8)
    before = solve(model, scheduler, noise, 5)
    for key, value in edit.items():
        setattr(scheduler.config, key, value)
    expected = solve(model, ours(**edit), noise, 5)
    assert solve(model, scheduler, noise, 5).equal(expected) and not expected.equal(before)
    scheduler.save_pretrained(tmp_path)
    assert solve(model, ours.from_pretrained(tmp_path), noise, 5).equal(expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_new_alphas_cumprod_is_honoured(ours, in_place):
    scheduler, stock, (clean, noise) = ours(), diffusers.DDPMScheduler(**COSINE), torch.randn(2, 3, 4)
    if in_place:
        scheduler.alphas_cumprod.copy_(stock.alphas_cumprod)
    else:
        scheduler.alphas_cumprod = stock.alphas_cumprod
    inputs = clean, noise, torch.tensor([3, 500, 900])
    torch.testing.assert_close(scheduler.add_noise(*inputs), stock.add_noise(*inputs))


@pytest.mark.parametrize("name", ["add_noise", "get_velocity"])
def test_the_forward_process_compiles_whole_and_reads_nothing_from_the_device(ours, name):
    method, inputs = getattr(ours(), name), (*torch.randn(2, 3, 4), torch.tensor([0, 500, 999]))
    torch.compiler.reset()
    compiled = torch.compile(method, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), getattr(diffusers.DDPMScheduler(), name)(*inputs))
    assert method(*(each.to("meta") for each in inputs)).is_meta


def test_every_class_that_is_listed_as_compatible_builds(ours):
    scheduler = ours(**SCALED_LINEAR)
    names = {
        type(each.from_config(scheduler.config)).__name__
        for each in scheduler.compatibles
        if each.__module__.startswith("diffusers.schedulers")
    }
    assert {"EDMEulerScheduler", "DDIMScheduler"} <= names


def test_stock_ddims_helpers_have_its_values(ours):
    stock = diffusers.DDIMScheduler(**SCALED_LINEAR, set_alpha_to_one=ours is ProbabilityFlowScheduler)
    scheduler = ours.from_config(stock.config)
    assert scheduler.final_alpha_cumprod == stock.final_alpha_cumprod
    for pair in ((900, 800), (torch.tensor(40), torch.tensor(-60))):
        torch.testing.assert_close(scheduler._get_variance(*pair), stock._get_variance(*pair))


def test_a_step_unpacks_as_monai_expects(ours):
    scheduler, volume = ours(), torch.randn(1, 1, 4, 4, 4)
    scheduler.set_timesteps(3)
    sample, clean = scheduler.step(volume, scheduler.timesteps[0], volume)
    assert sample.shape == clean.shape == volume.shape
