"""The likelihood, invert, interpolate and sweep jobs."""

import csv
import math

import numpy as np
import pytest
import torch
from helpers import generator
from mixtures import Mixture
from PIL import Image
from safetensors.torch import load_file

import ddim_ext
from ddim_ext.core.bound import discretised_gaussian_nll
from ddim_ext.evaluation.likelihood import bound_terms
from ddim_ext.io import reports
from ddim_ext.io.images import open_images
from ddim_ext.runtime.network import Network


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


@pytest.mark.parametrize("mean", [0.3, -1.2, 5.0])
def test_the_discretised_gaussian_sums_to_one(mean):
    levels = torch.linspace(-1, 1, 256, dtype=torch.float64)[:, None]
    bits = discretised_gaussian_nll(levels, torch.tensor(mean), torch.tensor(1e-4))
    assert bits.isfinite().all() and (2**-bits).sum().item() == pytest.approx(1)


def test_the_bound_does_not_depend_on_the_batch(conditional_checkpoint, image_folder):
    options = {"num_timesteps": 4, "precision": "fp32"}
    one, many = (ddim_ext.likelihood(conditional_checkpoint, image_folder, batch_size=n, **options) for n in (1, 5))
    assert vars(one) == pytest.approx(vars(many), rel=1e-4)
    assert one.num_images == 12 and 0 < one.standard_error < one.bits_per_dim


def fail_after(monkeypatch, calls):
    """Count network calls, and stop as Ctrl-C would after so many."""
    made = []

    def counted(self, *inputs):
        if len(made) == calls:
            raise KeyboardInterrupt
        made.append(len(inputs[0]))
        return call(self, *inputs)

    monkeypatch.undo()
    call = Network.__call__
    monkeypatch.setattr(Network, "__call__", counted)
    return made


def test_invert_saves_the_pipelines_latents_and_resumes(checkpoint, image_folder, tmp_path, monkeypatch):
    options = {"num_inference_steps": 3, "precision": "fp32", "batch_size": 4, "output_dir": tmp_path}
    fail_after(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        ddim_ext.invert(checkpoint, image_folder, **options)
    made = fail_after(monkeypatch, None)
    result = ddim_ext.invert(checkpoint, image_folder, **options)
    assert sum(made) == 3 * (4 + 12)  # the last batch, then the reconstructions
    pipe = ddim_ext.GeneralizedDDIMPipeline.from_pretrained(checkpoint, precision="fp32")
    expected = pipe.invert(open_images(image_folder).batch(range(12), (3, 8, 8)), 3)
    torch.testing.assert_close(load_file(result.latents_file)["latents"], expected, atol=1e-4, rtol=0)
    assert Image.open(tmp_path / "reconstructions.png").width > 12 * 8


def test_interpolation_from_a_seed_starts_on_that_seeds_sample(checkpoint, image_folder, tmp_path):
    options = {"num_inference_steps": 3, "precision": "fp32"}
    ddim_ext.sample(checkpoint, 1, tmp_path / "sample", seed=5, **options)
    result = ddim_ext.interpolate(checkpoint, "5", f"{image_folder}/class0/00.png", 4, tmp_path / "path", **options)
    first = np.array(Image.open(result.strip))[:96:12, :96:12].astype(int)
    assert abs(first - np.array(Image.open(tmp_path / "sample" / "000000.png"))).max() <= 1
    assert Image.open(result.animation).n_frames == 4 + 2  # there and back
    with pytest.raises(ValueError, match="neither an image file nor a seed"):
        ddim_ext.interpolate(checkpoint, "5", "missing.png")


def test_sweep_reports_each_cell_and_resumes(checkpoint, image_folder, dinov2, tmp_path, monkeypatch):
    schedulers = ("heun", "sigma_hat", "UniPCMultistepScheduler:solver_order=3,use_karras_sigmas=true")
    common = {"num_images": 3, "reference": image_folder, "precision": "fp32", **dinov2}
    options = {"schedulers": schedulers, "num_inference_steps": (2, 4), "output_dir": tmp_path, **common}
    fail_after(monkeypatch, 100 + 20 + 3 + 7 + 1)
    with pytest.raises(KeyboardInterrupt):
        ddim_ext.sweep(checkpoint, **options)
    made = fail_after(monkeypatch, None)
    rows = ddim_ext.sweep(checkpoint, **options).rows
    assert len(made) == 2 + 4 + 2 + 4
    assert [row["calls"] for row in rows] == [3, 7, 2, 4, 2, 4]
    common.pop("reference")
    alone = ddim_ext.evaluate(checkpoint, image_folder, scheduler="sigma_hat", num_inference_steps=4, **common)
    assert rows[3]["fid"] == pytest.approx(alone.fid)
    with (tmp_path / "results.csv").open() as table:
        assert [(row["scheduler"], float(row["error"])) for row in csv.DictReader(table)] == [
            (row["scheduler"], row["error"]) for row in rows
        ]
    assert all((tmp_path / name).stat().st_size for name in ("results.md", "plot.png", "pictures.png"))
    assert (
        ddim_ext.sweep(checkpoint, **options | {"schedulers": ("ode",), "num_inference_steps": (100,)}).rows[0]["error"]
        == 0
    )


def test_users_text_stays_text_in_tables():
    rows = [{"name": "=a|<b>[c](d)\n*e* snake_case", "value": -0.5}]
    assert reports.csv_table(rows).splitlines()[1].startswith("\"'=a|")
    assert reports.markdown_table(rows).splitlines()[2] == r"| =a\|\<b\>\[c\](d) \*e\* snake_case | -0.5 |"
