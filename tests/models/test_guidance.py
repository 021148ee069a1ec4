import pytest
import torch
import zoo
from diffusers import DDIMScheduler
from fake_gpu import pipeline
from helpers import garment_classes, generator, read_pngs, rmse, tiny_unet

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, ProbabilityFlowScheduler
from ddim_ext.training.denoising import Denoising

FOLDER = str(zoo.FOLDER / "v-conditional")


@pytest.fixture
def pipe():
    pipe = GeneralizedDDIMPipeline.from_pretrained(FOLDER, precision="fp32")
    pipe.null_class = zoo.NULL_CLASS
    return pipe


def run(pipe, steps=5, **options):
    noise = torch.randn(20, 1, 16, 16, generator=generator(7))
    return pipe(None, steps, None, noise, torch.arange(20) % 10, "latent", **options).images


@pytest.mark.parametrize("is_stock", [False, True])
def test_guidance_is_the_textbook_formula(pipe, is_stock):
    model = zoo.v_conditional()
    pipe.scheduler = DDIMScheduler.from_config(model.scheduler.config) if is_stock else model.ode()
    torch.testing.assert_close(run(pipe, guidance_scale=3), model.sample(pipe.scheduler, 5, 20, 7), atol=2e-3, rtol=0)


def test_guidance_replays_as_one_graph(request):
    def images():
        pipe = pipeline(ProbabilityFlowScheduler())
        pipe.null_class = 2
        return [pipe(2, 3, generator(), None, 1, "pt", guidance_scale=scale).images for scale in (2, 2, 2, 2, 3, 3, 3)]

    expected, recorded = images(), request.getfixturevalue("recorded")
    torch.testing.assert_close(images(), expected, atol=1e-3, rtol=0)
    assert len(recorded) == 3


def test_a_model_with_no_null_class_says_so():
    for unet, label, cause in [
        (tiny_unet(), None, "not class-conditional"),
        (tiny_unet(num_class_embeds=3), 0, "null_class"),
    ]:
        with pytest.raises(ValueError, match=cause):
            GeneralizedDDIMPipeline(unet, DDIMScheduler())(class_labels=label, guidance_scale=3)


def test_a_calibration_keeps_its_guidance_and_gives_way_at_another(pipe):
    converged, by_solver = (
        run(pipe, 40, guidance_scale=3),
        {scale: run(pipe, guidance_scale=scale) for scale in (1, 3, 5)},
    )
    pipe.scheduler = ddim_ext.calibrate(pipe, 5, guidance_scale=3.0, max_network_calls=2000)
    assert pipe.scheduler.config.guidance_scale == 3 and rmse(run(pipe), converged) < 0.8 * rmse(
        by_solver[3], converged
    )
    assert all(run(pipe, guidance_scale=scale).equal(by_solver[scale]) for scale in (1, 5))


def test_the_commands_guide_and_count_passes(tmp_path):
    options = {"guidance_scale": 3, "null_class": 10, "num_inference_steps": 5}
    assert "5 calls each, of 2 passes" in str(ddim_ext.sample(FOLDER, 20, tmp_path / "sample", **options))
    found = garment_classes(read_pngs(tmp_path / "sample")[:, None] / 255)
    assert sum(label == index % 10 for index, label in enumerate(found)) >= 17
    with pytest.raises(ValueError, match="guidance_scale is 3"):
        ddim_ext.sample(FOLDER, 20, tmp_path / "sample", **options | {"guidance_scale": 2})
    assert ddim_ext.sweep(FOLDER, "ode", num_images=1, output_dir=tmp_path / "sweep", **options).rows[0]["passes"] == 10


@pytest.mark.parametrize(("dropout", "low", "high"), [(None, 0.06, 0.14), (0, 0, 0)])
def test_training_drops_labels_to_a_null_class(image_folder, tmp_path, monkeypatch, dropout, low, high):
    seen, loss = [], Denoising.loss
    monkeypatch.setattr(Denoising, "loss", lambda *given: seen.append(given[2]["labels"]) or loss(*given))
    options = {"model_size": "tiny", "class_conditional": True, "train_batch_size": 200, "output_dir": tmp_path}
    for updates, asked in ((1, dropout), (2, None)):  # a resumed run keeps its choice
        ddim_ext.train(image_folder, updates, label_dropout=asked, **options)
    assert low <= (torch.cat(seen) == 3).float().mean() <= high
    assert GeneralizedDDIMPipeline.from_pretrained(tmp_path).classes.null_row == (None if dropout == 0 else 3)
