"""Calibrating stock pipelines and plain functions."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
import zoo
from helpers import generator, rmse, solve
from mixtures import SCALED_LINEAR, Mixture
from pipelines import FLUX, WAN, built

from ddim_ext import CalibratedScheduler, ProbabilityFlowScheduler, calibrate
from ddim_ext.schedulers.stock import strong_stock_schedulers

SMALL = {"max_network_calls": 1200}


@pytest.mark.parametrize(
    ("name", "stock", "batch"),
    [
        ("StableDiffusionPipeline", diffusers.PNDMScheduler(**SCALED_LINEAR), "num_images_per_prompt"),
        ("StableDiffusionPipeline", diffusers.EDMEulerScheduler(), "num_images_per_prompt"),
        ("StableDiffusion3Pipeline", diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), None),
        ("FluxPipeline", diffusers.FlowMatchEulerDiscreteScheduler(**FLUX), None),
        ("WanPipeline", diffusers.UniPCMultistepScheduler(**WAN), None),
    ],
    ids=lambda each: each if isinstance(each, str | None) else type(each).__name__,
)
def test_the_report_holds_in_the_pipeline_with_its_prompts_and_guidance(name, stock, batch):
    run, pipe, keywords = built(name, stock)
    keywords |= {batch: 16} if batch else {k: v.expand(16, *v.shape[1:]) for k, v in keywords.items() if "embeds" in k}
    calibrated, ode = calibrate(pipe, 4, **SMALL, **keywords), ProbabilityFlowScheduler.from_config(stock.config)
    assert pipe.scheduler is stock
    truth = run(ode, 24)
    error = rmse(run(calibrated, 4), truth)
    assert error < rmse(run(ode, 4), truth) + 1e-6  # a random network may leave nothing to gain
    assert error == pytest.approx(calibrated.report[0]["error"], rel=0.4)


def test_guided_dit_is_fitted_on_the_half_of_its_latents_that_it_reads():
    model = zoo.dit()
    calibrated, converged = model.calibrate(5, max_network_calls=2000), model.converged(20, 1)
    error, ode_error = (model.error(model.sample(each, 5, 20, 1), converged) for each in (calibrated, model.ode()))
    assert error < ode_error and calibrated.report[0]["ode_error"] == pytest.approx(ode_error, rel=0.4)


def test_an_image_to_image_pipeline_is_refused():
    _, pipe, keywords = built("StableDiffusionImg2ImgPipeline", diffusers.DDIMScheduler())
    with pytest.raises(ValueError, match="pure noise"):
        calibrate(pipe, 4, **SMALL, **keywords | {"strength": 1.0})


@pytest.mark.parametrize("shape", [(1,), (7,), (16, 2), (1, 2500), (2, 4, 6), (1, 3, 4, 5), (2, 2, 2, 3, 3)], ids=str)
def test_a_function_of_any_rank_is_fitted_with_its_conditions(shape, tmp_path):
    ddpm = diffusers.DDPMScheduler(prediction_type="sample", clip_sample=False)

    def network(sample, timestep, centre, spread):
        """The exact denoiser of N(centre, spread²)."""
        alpha_bar, centre = (each.view(-1, *[1] * len(shape)) for each in (ddpm.alphas_cumprod[timestep], centre))
        gain = alpha_bar.sqrt() * spread**2 / (alpha_bar * spread**2 + 1 - alpha_bar)
        return centre + gain * (sample - alpha_bar.sqrt() * centre)

    conditions = {"centre": torch.randn(100), "spread": 0.5}
    calibrate(network, 3, scheduler=ddpm, sample_shape=shape, conditions=conditions, **SMALL).save_pretrained(tmp_path)
    noise, centres = torch.randn(8, *shape), torch.randn(8)

    def model(sample, timestep):
        return SimpleNamespace(sample=network(sample, timestep, centres, 0.5))

    ode = ProbabilityFlowScheduler.from_config(ddpm.config)
    truth, found = solve(model, ode, noise, 100), solve(model, CalibratedScheduler.from_pretrained(tmp_path), noise, 3)
    assert rmse(found, truth) < rmse(solve(model, ode, noise, 3), truth) / 4


def test_a_scheduler_with_only_betas_describes_the_model():
    model, betas = Mixture((1, 4, 4, 4), **SCALED_LINEAR), diffusers.DDPMScheduler(**SCALED_LINEAR).betas
    calibrated = calibrate(model, 3, scheduler=SimpleNamespace(betas=betas), sample_shape=(1, 4, 4, 4), **SMALL)
    assert calibrated.betas.equal(betas) and calibrated.report[0]["error"] < calibrated.report[0]["ode_error"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample_shape": None}, "sample_shape"),
        ({"sample_shape": (3, 0)}, "sample_shape"),
        ({"obs": torch.zeros(3)}, "go in conditions"),
        ({"conditions": {"a": torch.zeros(2), "b": torch.zeros(3)}}, "same number of rows"),
    ],
)
def test_a_bad_description_of_a_function_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(Mixture(), **{"scheduler": diffusers.DDPMScheduler(), "sample_shape": (3, 8, 8)} | options)


@pytest.mark.parametrize("budget", [1200, 5000])
def test_a_model_whose_ode_does_not_converge_is_refused(budget):
    def chaotic(sample, timestep):
        return (50 * sample).sin()

    ddpm = diffusers.DDPMScheduler(prediction_type="sample")
    with pytest.raises(ValueError, match="does not converge"):
        calibrate(chaotic, 3, scheduler=ddpm, sample_shape=(1, 8, 8), max_network_calls=budget)


def test_the_report_has_the_best_stock_schedulers_errors():
    model, ode = Mixture(), ProbabilityFlowScheduler()
    (row,) = calibrate(diffusers.DDPMPipeline(model, diffusers.DDPMScheduler(clip_sample=False)), 5).report
    noise = torch.randn(64, 3, 8, 8, generator=generator())
    truth, rivals = solve(model, ode, noise, 100), strong_stock_schedulers(ode)
    for suffix, steps in (("", 5), ("_2x", 10)):
        errors = {name: rmse(solve(model, each, noise, steps), truth) for name, each in rivals.items()}
        assert errors[row[f"stock{suffix}"]] < 1.2 * min(errors.values())
        assert row[f"stock_error{suffix}"] == pytest.approx(min(errors.values()), rel=0.4)


@pytest.mark.parametrize("name", ["latent", "edm"])
def test_one_calibration_serves_other_sizes(name):
    model = zoo.MODELS[name]()
    calibrated, (channels, height, width) = model.calibrate(5, max_network_calls=2000), model.shape
    for shape in ((channels, height, width * 3 // 2), (channels, height // 2, width)):
        converged = model.sample(model.ode(), 30, 16, 1, shape)
        ours, ode = (model.error(model.sample(each, 5, 16, 1, shape), converged) for each in (calibrated, model.ode()))
        assert ours < ode
