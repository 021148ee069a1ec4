"""An `LDMPipeline` checkpoint in our pipeline and in each command."""

import numpy as np
import pytest
import torch
import zoo
from diffusers import DDIMScheduler, DiffusionPipeline, LDMPipeline
from helpers import generator, read_pngs

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.commands.calibrate import write_calibration

LATENT = str(zoo.FOLDER / "latent")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return str(ddim_ext.sample(LATENT, 4, tmp_path_factory.mktemp("pictures"), num_inference_steps=10).output_dir)


def both(stock, ours, steps):
    return (
        pipe(2, num_inference_steps=steps, generator=generator(), output_type="np").images for pipe in (stock, ours)
    )


def test_our_pipeline_gives_stocks_pictures(tmp_path):
    stock, ours = LDMPipeline.from_pretrained(LATENT), GeneralizedDDIMPipeline.from_pretrained(LATENT, precision="fp32")
    assert ours.scheduler.config.bounded_data is False
    ours.scheduler = DDIMScheduler.from_config(stock.scheduler.config)
    ours.save_pretrained(tmp_path)
    np.testing.assert_allclose(*both(DiffusionPipeline.from_pretrained(tmp_path), ours, 5), atol=1e-3)


def test_pictures_go_in_and_come_out(pictures, dinov2, tmp_path):
    assert read_pngs(pictures).shape == (4, 32, 32)
    assert ddim_ext.invert(LATENT, pictures, output_dir=tmp_path / "inverted").mse < 0.003
    ddim_ext.interpolate(LATENT, f"{pictures}/000000.png", "1", 3, tmp_path / "frames", num_inference_steps=3)
    assert ddim_ext.evaluate(LATENT, pictures, 4, num_inference_steps=10, **dinov2).fid < 0.01
    calibration = str(write_calibration(LATENT, 4, 1500, tmp_path / "calibration").output_dir)
    calibrated, ode = ddim_ext.sweep(calibration, (calibration, "ode"), 4, 16, output_dir=tmp_path / "sweep").rows
    assert calibrated["error"] < ode["error"]
    with pytest.raises(ValueError, match="is a latent model"):
        ddim_ext.likelihood(LATENT, pictures)


@pytest.mark.parametrize("job", ["train", "progressive", "trajectory"])
def test_training_keeps_the_autoencoder(pictures, job, tmp_path):
    options = {"train_batch_size": 2, "output_dir": tmp_path}
    if job == "train":
        assert ddim_ext.train(pictures, 2, LATENT, **options).figures[0]["loss"] < 1
    else:
        ddim_ext.distill(LATENT, pictures, job, 4, 8, 2, 2, 1, **options)
    stock, ours = (
        DiffusionPipeline.from_pretrained(tmp_path),
        GeneralizedDDIMPipeline.from_pretrained(tmp_path, precision="fp32"),
    )
    torch.testing.assert_close(stock.vqvae.state_dict(), LDMPipeline.from_pretrained(LATENT).vqvae.state_dict())
    assert not ours.scheduler.config.bounded_data
    if job != "train":
        np.testing.assert_allclose(*both(stock, ours, 4), atol=2e-3)
