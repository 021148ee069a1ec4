import math
import statistics

import pytest
import torch
from diffusers import (
    HeunDiscreteScheduler,
    ScoreSdeVeScheduler,
)
from helpers import SPACINGS, rmse, solve
from mixtures import COSINE, SCALED_LINEAR, Mixture

from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.schedulers.stock import strong_stock_schedulers

SOLVERS = [{"solver": "euler"}, {"solver": "heun"}, {"solver_order": 2}, {"solver_order": 3}]


@pytest.mark.parametrize("spacing", SPACINGS)
def test_euler_is_ddim(spacing):
    model, noise = Mixture(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    euler = solve(model, ProbabilityFlowScheduler(solver="euler", timestep_spacing=spacing), noise, 9)
    torch.testing.assert_close(euler, solve(model, GeneralizedDDIMScheduler(timestep_spacing=spacing), noise, 9))


def test_heun_equals_stock():
    model, noise = Mixture(), torch.randn(2, 3, 8, 8)
    stock = HeunDiscreteScheduler(beta_start=0.0001, beta_end=0.02, timestep_spacing="trailing")
    stock.set_timesteps(10)
    expected = solve(model, stock, noise * (1 + stock.sigmas[0] ** 2).sqrt())
    ours = ProbabilityFlowScheduler(solver="heun", timestep_spacing="trailing")
    torch.testing.assert_close(solve(model, ours, noise, 10), expected, atol=2e-4, rtol=0)
    assert ours.timesteps.tolist() == stock.timesteps.tolist()


@pytest.mark.parametrize(("options", "order"), list(zip(SOLVERS, [1, 2, 2, 3], strict=True)))
def test_order_of_convergence(options, order):
    model, start = Mixture(components=1, mean=0.2), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    errors = []
    for steps in (40, 80):
        scheduler = ProbabilityFlowScheduler(**options)
        scheduler.set_timesteps(sigmas=torch.logspace(math.log10(20), -1, steps + 1, dtype=torch.float64))
        # The error is read at the last level, before the step to the clean image.
        state = solve(model, scheduler, start, timesteps=scheduler.timesteps[:-1])
        errors.append(rmse(state, model.gaussian_flow(start, 20, 0.1)))
    assert math.log2(errors[0] / errors[1]) > order - 0.15


def test_the_default_beats_the_best_stock_solver_on_exact_denoisers():
    cases = [
        ({"beta_schedule": "linear"}, {"shape": (3, 32, 32)}),
        (SCALED_LINEAR, {"shape": (4, 16, 12), "variance": 0.7}),
        (COSINE, {"shape": (1, 28, 28), "mean": -0.4}),
    ]
    ratios = []
    for schedule, data in cases:
        model, noise = Mixture(**data, **schedule), torch.randn(16, *data["shape"])
        truth = solve(model, ProbabilityFlowScheduler(**schedule, timestep_spacing="trailing"), noise, 300)
        ours = ProbabilityFlowScheduler(**schedule)
        # Stock repeats timesteps on a Karras grid over a cosine schedule.
        rivals = [
            each for key, each in strong_stock_schedulers(ours).items() if schedule != COSINE or "karras" not in key
        ]
        for steps in (5, 10):
            error, *stock = (rmse(solve(model, each, noise, steps), truth) for each in (ours, *rivals))
            ratios.append(error / min(stock))
    assert statistics.geometric_mean(ratios) <= 0.75 and max(ratios) <= 1.05, ratios


@pytest.mark.parametrize("options", SOLVERS)
@pytest.mark.parametrize("spacing", SPACINGS)
def test_zero_terminal_snr_is_solved(options, spacing):
    schedule = {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}
    model, noise = Mixture(components=1, **schedule), torch.randn(1, 3, 8, 8)
    scheduler = ProbabilityFlowScheduler(**options, **schedule, timestep_spacing=spacing)
    for steps in (1, 2, 3):
        assert solve(model, scheduler, noise, steps).isfinite().all()
    assert rmse(solve(model, scheduler, noise, 60), model.gaussian_flow(noise, 1e9, 0)) < 0.04


@pytest.mark.parametrize("prediction_type", ["sample", "v_prediction"])
def test_prediction_types_agree(prediction_type):
    noise = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    found = solve(
        Mixture(prediction_type=prediction_type), ProbabilityFlowScheduler(prediction_type=prediction_type), noise, 8
    )
    torch.testing.assert_close(found, solve(Mixture(), ProbabilityFlowScheduler(), noise, 8))


@pytest.mark.parametrize("options", SOLVERS)
@pytest.mark.parametrize("announce", [True, False])
def test_a_run_may_begin_midway(options, announce):
    model, sample = Mixture(), torch.randn(2, 3, 8, 8)
    scheduler = ProbabilityFlowScheduler(**options)
    scheduler.set_timesteps(10)
    begin = 4 * scheduler.order
    if announce:
        scheduler.set_begin_index(begin)
    found = solve(model, scheduler, sample, timesteps=scheduler.timesteps[begin:])
    scheduler.set_timesteps(timesteps=scheduler.timesteps[begin:].unique_consecutive())
    torch.testing.assert_close(found, solve(model, scheduler, sample))


@pytest.mark.parametrize("options", SOLVERS)
def test_timesteps_that_stay_on_the_device_give_the_same_run(options):
    model, sample = Mixture(), torch.randn(2, 3, 8, 8)
    scheduler = ProbabilityFlowScheduler(**options)
    scheduler.set_timesteps(8)
    tail = scheduler.timesteps[2:]
    expected = solve(model, scheduler, sample, timesteps=tail)
    scheduler.set_timesteps(8)
    torch.testing.assert_close(solve(model, scheduler, sample, timesteps=tail[:, None].expand(-1, 2)), expected)


def test_explicit_sigmas_are_used_as_given():
    scheduler = ProbabilityFlowScheduler()
    scheduler.set_timesteps(sigmas=[80, 5, 0.3, 0])
    assert scheduler.sigmas.tolist() == pytest.approx([80, 5, 0.3, 0], rel=1e-5)
    assert scheduler.num_inference_steps == 3
    for bad in ([1, 2], [1000, 1], [1, 1e-5], []):
        with pytest.raises(ValueError, match="sigmas must fall"):
            scheduler.set_timesteps(sigmas=bad)


def test_misuse_is_refused():
    scheduler, x = ProbabilityFlowScheduler(), torch.zeros(1, 1)
    with pytest.raises(ValueError, match="set_timesteps"):
        scheduler.step(x, 999, x)
    scheduler.set_timesteps(timesteps=[999, 10])
    with pytest.raises(ValueError, match="not on the grid"):
        scheduler.step(x, 500, x)
    with pytest.raises(ValueError, match="deterministic"):
        scheduler.step(x, 999, x, eta=0.5)


@pytest.mark.parametrize("options", SOLVERS[1:])
def test_native_ve_checkpoints_follow_the_exact_score(options):
    model = Mixture(components=1, mean=0.5, variance=0.01, prediction_type="score")
    scheduler = ProbabilityFlowScheduler.from_config(ScoreSdeVeScheduler(sigma_max=50.0).config, **options)
    noise = torch.randn(4, 3, 8, 8)
    pipe = GeneralizedDDIMPipeline(model, scheduler)
    images = pipe(latents=noise, num_inference_steps=40, output_type="pt").images
    assert rmse(images, model.gaussian_flow(noise, 50, 0).clamp(0, 1)) < 0.003
    assert rmse(pipe(latents=pipe.invert(images, 40), num_inference_steps=40, output_type="pt").images, images) < 0.005
