import json
import shutil

import diffusers
import pytest
import torch
from helpers import generator, read_pngs, rmse, solve, tiny_unet
from mixtures import SCALED_LINEAR, Mixture
from test_scheduler_contract import stable_diffusion

import ddim_ext
from ddim_ext import CalibratedScheduler, GeneralizedDDIMPipeline, ProbabilityFlowScheduler, calibrate
from ddim_ext.calibration.fitting import Fitter
from ddim_ext.calibration.search import search_grid
from ddim_ext.calibration.update import bands, detail, layout
from ddim_ext.calibration.update.basis import BANDS, Basis
from ddim_ext.cli import main

SMALL = {"max_network_calls": 1200}


@pytest.fixture(scope="module")
def fitted():
    model = Mixture((4, 64, 48), variance=0.7, **SCALED_LINEAR)
    pipe = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler(**SCALED_LINEAR))
    before = pipe.scheduler, dict(pipe.config), torch.get_rng_state()
    scheduler = calibrate(pipe, 5)
    assert pipe.scheduler is before[0] and dict(pipe.config) == before[1] and torch.get_rng_state().equal(before[2])
    return model, scheduler, model.image_calls


def test_five_calls_beat_the_best_stock_ten_on_new_noises(fitted):
    model, scheduler, calls = fitted
    noise = torch.randn(16, 4, 64, 48)
    truth = solve(model, ProbabilityFlowScheduler(**SCALED_LINEAR), noise, 100)
    stock = [
        each(**SCALED_LINEAR, solver_order=order, use_karras_sigmas=True)
        for each in (diffusers.DEISMultistepScheduler, diffusers.UniPCMultistepScheduler)
        for order in (2, 3)
    ]
    assert rmse(solve(model, scheduler, noise, 5), truth) < min(
        rmse(solve(model, each, noise, 10), truth) for each in stock
    )
    assert calls <= 5000
    assert [row["calls"] for row in scheduler.report] == [5]
    assert all(row["error"] < row["ode_error"] for row in scheduler.report)


def test_saved_and_reloaded_it_gives_the_same_images_in_a_stock_pipeline(fitted, tmp_path):
    model, scheduler, _ = fitted
    scheduler.save_pretrained(tmp_path)
    assert (tmp_path / "scheduler_config.json").stat().st_size < 100_000
    swapped = diffusers.DDIMScheduler.from_config(scheduler.config)
    options = {"batch_size": 2, "num_inference_steps": 5, "output_type": "np"}
    ours = GeneralizedDDIMPipeline(model, scheduler)(**options, generator=generator()).images
    for back in (CalibratedScheduler.from_pretrained(tmp_path), CalibratedScheduler.from_config(swapped.config)):
        assert (diffusers.DDPMPipeline(model, back)(**options, generator=generator()).images == ours).all()


def test_what_it_was_not_fitted_for_gets_an_error_that_says_what_to_run(fitted):
    scheduler = fitted[1]
    with pytest.raises(ValueError, match=r"run calibrate\(pipe, num_inference_steps=4\)"):
        scheduler.set_timesteps(4)
    scheduler.set_timesteps(5)
    wrong = torch.zeros(1, 3, 8, 8)
    with pytest.raises(ValueError, match=r"shape \[4, 64, 48\].*run calibrate"):
        scheduler.step(wrong, scheduler.timesteps[0], wrong)
    with pytest.raises(ValueError, match="pure noise"):
        scheduler.set_begin_index(2)
    with pytest.raises(ValueError, match="no calibration"):
        CalibratedScheduler.from_config(diffusers.DDPMScheduler().config)
    with pytest.raises(ValueError, match="damaged"):
        CalibratedScheduler.from_config(scheduler.config, calibrations={"5": {"updates": "AAAA"}})


def test_step_neither_reads_from_the_device_nor_breaks_a_graph(fitted):
    scheduler, (output, start) = fitted[1], torch.randn(2, 2, 4, 64, 48)

    def run(step, device):
        scheduler.set_timesteps(5, device)
        sample = start.to(device)
        for t in scheduler.timesteps:
            sample = step(output.to(device), t, sample, return_dict=False)[0]
        return sample

    assert run(scheduler.step, "meta").is_meta
    torch.compiler.reset()
    compiled = run(torch.compile(scheduler.step, fullgraph=True, backend="eager"), "cpu")
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled, run(scheduler.step, "cpu"), atol=1e-3, rtol=1e-3)


def test_a_fit_that_loses_is_replaced_by_the_default_solver(monkeypatch):
    fit, model, noise = Fitter.fit, Mixture(), torch.randn(2, 3, 8, 8)
    monkeypatch.setattr(
        Fitter, "fit", lambda *arguments: (lambda updates, images: (updates, images + 1))(*fit(*arguments))
    )
    scheduler = calibrate(GeneralizedDDIMPipeline(model, ProbabilityFlowScheduler()), 6, **SMALL)
    assert rmse(solve(model, scheduler, noise, 6), solve(model, ProbabilityFlowScheduler(), noise, 6)) < 1e-4


def test_the_fit_recovers_known_weights_by_band():
    basis, terms, images = Basis.of(torch.eye(2), (2, 6, 5)), torch.randn(2000, 3, 2, 30), torch.randn(1, 2, 6, 5)
    torch.testing.assert_close(basis.samples(basis.planes(basis.analyse(images))), images)
    target = bands.weigh_bands(torch.randn(3, 2, BANDS), terms, basis.bands)
    assert rmse(bands.weigh_bands(bands.fit_bands(terms, target, basis.bands)[0], terms, basis.bands), target) < 0.01


def test_the_layout_learns_a_curve_and_not_noise():
    estimate, weights, places = torch.randn(300, 1, 2), torch.ones(200).double(), torch.arange(2)
    target, start = estimate.flip(-1).cos(), torch.zeros(200, 1, 2)
    found, left_out = layout.fit_layout(start, estimate[:200], target[:200], weights, places)
    assert rmse(found(start[:100], estimate[200:]), target[200:]) < 0.05 and rmse(left_out, target[:200]) < 0.05
    noise = torch.randn(200, 1, 48)
    assert layout.fit_layout(0 * noise, torch.randn_like(noise), noise, weights, torch.arange(48))[0] is None


def test_detail_keeps_noise_in_texture_and_none_in_sky():
    basis, weights = Basis.of(torch.eye(1), (1, 16, 16)), torch.ones(48).double()
    textured = (torch.rand(64, 1, 1, 1) < 0.5).float()
    picture, noise, unrelated = torch.randn(3, 64, 1, 16, 16)
    terms = torch.stack([basis.analyse(picture * textured), basis.analyse(noise)], dim=1)
    wanted = (textured - 0.5) * noise  # what one weight for both kinds of image leaves
    found = detail.fit_detail(torch.eye(2), terms[:48], basis.analyse(wanted)[:48], weights, basis)
    assert rmse(found(terms[48:], basis), wanted[48:].flatten(2)) < 0.1
    assert detail.fit_detail(torch.eye(2), terms[:48], basis.analyse(unrelated)[:48], weights, basis) is None


def test_the_grid_moves_for_a_clear_gain_and_not_for_chance():
    model, trials = (ProbabilityFlowScheduler().family, float("inf"), 15), []

    def errors_of(grid):
        trials.append(grid)
        return (1 + (grid[0] - 650).abs() / 200) * (0.05 * torch.randn(32)).exp()

    start = search_grid(5, *model, None, 0)
    assert search_grid(5, *model, lambda _: (0.2 * torch.randn(32)).exp(), 5).equal(start)
    assert abs(search_grid(5, *model, errors_of, 8)[0] - 650) < 40 < abs(start[0] - 650) and len(trials) <= 8


@pytest.mark.parametrize("budget", [1050, 1500, 3000])
def test_the_budget_is_kept_and_used(budget):
    model = Mixture()
    calibrate(GeneralizedDDIMPipeline(model, ProbabilityFlowScheduler()), [2, 3], max_network_calls=budget)
    assert budget - 16 * (24 + 5) < model.image_calls <= budget


@pytest.mark.parametrize(
    "schedule",
    [
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        {"prediction_type": "sample", "num_train_timesteps": 20, "beta_end": 0.5},
        {"prediction_type": "score", "sigma_min": 0.01, "sigma_max": 50},
    ],
)
def test_other_schedules_gain_too(schedule):
    pipe = GeneralizedDDIMPipeline(Mixture((1, 8, 8), components=1, **schedule), ProbabilityFlowScheduler(**schedule))
    scheduler, noise = calibrate(pipe, [1, 3], **SMALL), torch.randn(8, 1, 8, 8)
    truth, plain = (solve(pipe.unet, pipe.scheduler, noise, steps) for steps in (20, 3))
    assert rmse(solve(pipe.unet, scheduler, noise, 3), truth) < rmse(plain, truth) / 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_prompts_and_guidance_reach_stable_diffusion():
    pipe, prompts = stable_diffusion(diffusers.StableDiffusionPipeline, diffusers.PNDMScheduler(**SCALED_LINEAR))
    keywords = prompts | {"guidance_scale": 3.0, "num_images_per_prompt": 16}
    calibrated, ode = calibrate(pipe, 4, **SMALL, **keywords), ProbabilityFlowScheduler(**SCALED_LINEAR)

    def run(scheduler, steps):
        pipe.scheduler = scheduler
        return pipe(**keywords, num_inference_steps=steps, generator=generator(), output_type="latent").images

    truth = run(ode, 24)
    error = rmse(run(calibrated, 4), truth)
    assert error < rmse(run(ode, 4), truth) and error == pytest.approx(calibrated.report[0]["error"], rel=0.3)


@pytest.mark.parametrize(
    "options",
    [{"num_inference_steps": n} for n in (0, 51, [], 2.5)] + [{"max_network_calls": 100}, {"generator": None}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        calibrate(GeneralizedDDIMPipeline(Mixture(), ProbabilityFlowScheduler()), **options)


@pytest.fixture(scope="module")
def folder(conditional_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration")
    steps = ["--num_inference_steps", "2", "3"]
    main(["calibrate", conditional_checkpoint, *steps, "--max_network_calls", "1200", "--output_dir", str(path)])
    return path


def test_the_commands_folder_is_a_model_or_a_scheduler(folder, conditional_checkpoint, tmp_path):
    assert ddim_ext.sample(str(folder), 2, tmp_path / "a").calls_per_image == 3
    ddim_ext.sample(conditional_checkpoint, 2, tmp_path / "b", scheduler=str(folder))
    assert (read_pngs(tmp_path / "a") == read_pngs(tmp_path / "b")).all()
    rows = ddim_ext.sweep(conditional_checkpoint, (str(folder), "ode"), (2, 4), 2, output_dir=tmp_path / "c").rows
    assert [row["calls"] for row in rows] == [2, 2, 4]
    assert "ode_error" in (folder / "README.md").read_text() and (folder / "samples.png").exists()
    assert json.loads((folder / "scheduler_config.json").read_text())["base_model"] is None


def test_other_weights_are_refused_but_not_another_precision(folder, tmp_path):
    pipe = GeneralizedDDIMPipeline.from_pretrained(folder, dtype=torch.float16)
    assert len(pipe(class_labels=0).images) == 1
    pipe.unet = tiny_unet(seed=1, num_class_embeds=3)
    with pytest.raises(ValueError, match="other weights"):
        pipe(class_labels=0)
    shutil.copy(folder / "scheduler_config.json", tmp_path)
    with pytest.raises(ValueError, match="calibration of a local model"):
        GeneralizedDDIMPipeline.from_pretrained(tmp_path)
