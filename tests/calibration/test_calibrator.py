import diffusers
import pytest
import torch
from helpers import generator, rmse, solve
from mixtures import SCALED_LINEAR, Mixture

from ddim_ext import CalibratedScheduler, GeneralizedDDIMPipeline, ProbabilityFlowScheduler, calibrate
from ddim_ext.calibration.fitting import Fitter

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


@pytest.mark.parametrize(
    "options",
    [{"num_inference_steps": n} for n in (0, 51, [], 2.5)] + [{"max_network_calls": 100}, {"generator": None}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        calibrate(GeneralizedDDIMPipeline(Mixture(), ProbabilityFlowScheduler()), **options)
