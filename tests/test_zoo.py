"""Defaults on trained models, whose faults random weights hide."""

import diffusers
import pytest
import torch
import zoo
from helpers import read_pngs, rmse
from zoo_networks import MODES, nearest_demonstrations

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler
from ddim_ext.cli import main
from ddim_ext.schedulers.stock import strong_stock_schedulers

PIXEL_MODELS = ["epsilon-linear-brief", "epsilon-cosine", "epsilon-cosine-brief", "flow-unet", "edm"]


def grain(images):
    """The mean difference between neighbours, as a share of the range: 0.1 for garments, and 0.5 for static."""
    return torch.as_tensor(images).float().diff(dim=-1).abs().mean().item()


@pytest.mark.parametrize("name", PIXEL_MODELS)
@pytest.mark.parametrize("scheduler", [None, "ddim", "ddpm", "heun"])
def test_the_sample_command_gives_pictures_and_not_static(name, scheduler, tmp_path):
    ddim_ext.sample(zoo.FOLDER / name, 8, tmp_path, scheduler=scheduler, num_inference_steps=10)
    assert 0.04 < grain(read_pngs(tmp_path) / 255) < 0.2


@pytest.mark.parametrize("name", PIXEL_MODELS[:3])
@pytest.mark.parametrize("ours", [ddim_ext.ProbabilityFlowScheduler, GeneralizedDDIMScheduler])
def test_a_swap_gives_pictures_and_not_static(name, ours):
    pipe = diffusers.DDPMPipeline.from_pretrained(zoo.FOLDER / name)
    pipe.scheduler = ours.from_config(pipe.scheduler.config)
    for steps in (5, 20):
        assert 0.04 < grain(pipe(8, num_inference_steps=steps, output_type="np").images[..., 0]) < 0.2


@pytest.mark.parametrize("name", ["epsilon-cosine-brief", "flow-unet", "edm"])
def test_a_sweep_ranks_a_calibration_first_and_the_plain_solver_last(name, tmp_path):
    model, folder = str(zoo.FOLDER / name), tmp_path / "calibration"
    main(["calibrate", model, "--max_network_calls", "1200", "--output_dir", str(folder)])
    rows = ddim_ext.sweep(model, (str(folder), "ode", "ddim"), (5,), 8, 8, output_dir=tmp_path / "sweep").rows
    assert rows[0]["error"] < rows[1]["error"] < rows[2]["error"] and 0.8 < rows[0]["sharpness"] < 1.2


@pytest.mark.parametrize("name", PIXEL_MODELS)
def test_inversion_returns_to_the_picture(name):
    pipe = GeneralizedDDIMPipeline.from_pretrained(zoo.FOLDER / name, precision="fp32")
    images = pipe(4, output_type="pt").images
    coarse, fine = (rmse(pipe(None, n, latents=pipe.invert(images, n), output_type="pt")[0], images) for n in (10, 100))
    # On a cosine schedule the sampler jumps the untrained top, which leaves a floor.
    assert fine < min(coarse, 0.05 if "cosine" in name else 0.002)


@pytest.mark.parametrize("name", ["flow-unet", "edm", "epsilon-cosine-brief"])
def test_what_we_save_comes_back(name, tmp_path):
    pipe, noise = GeneralizedDDIMPipeline.from_pretrained(zoo.FOLDER / name), torch.randn(2, 1, 16, 16)
    pipe.save_pretrained(tmp_path)
    assert GeneralizedDDIMPipeline.from_pretrained(tmp_path)(latents=noise).images == pipe(latents=noise).images
    assert "ddim_ext" not in (tmp_path / "model_index.json").read_text()


def test_a_policys_actions_stay_in_range_and_near_the_data():
    model, observed = zoo.policy(), zoo.policy().conditions(256, 1)["obs"]

    def distance(scheduler, steps):
        actions = model.sample(scheduler, steps, 256, 1)
        distances, modes = nearest_demonstrations(actions, observed)
        assert actions.abs().max() <= 1 and all((modes == mode).float().mean() > 0.1 for mode in MODES)
        return distances.mean()

    stock = diffusers.DDIMScheduler.from_config(model.scheduler.config)
    assert distance(model.ode(), 5) < distance(stock, 5)
    assert distance(model.calibrate(4), 4) < distance(stock, 10)


@pytest.mark.parametrize("name", ["latent", "dit", "flow-transformer", "video"])
def test_the_default_solver_beats_every_stock_one_at_five_calls(name):
    model = zoo.MODELS[name]()
    converged, rivals = model.converged(16, 1), strong_stock_schedulers(model.ode()).values()
    ours, *stock = (model.error(model.sample(each, 5, 16, 1), converged) for each in (model.ode(), *rivals))
    assert ours < min(stock)
