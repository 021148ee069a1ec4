import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, HeunDiscreteScheduler
from helpers import SPACINGS, generator, solve
from mixtures import COSINE, SCALED_LINEAR, Mixture

from ddim_ext import GeneralizedDDIMScheduler

PREDICTIONS = ["epsilon", "sample", "v_prediction"]
LIMITS = [{"clip_sample": False}, {"clip_sample": True}, {"thresholding": True, "sample_max_value": 1.5}]


def assert_same_steps(ours, stock, steps, channels=3, **stock_options):
    ours.set_timesteps(steps)
    stock.set_timesteps(steps)
    assert ours.timesteps.tolist() == stock.timesteps.tolist()
    for t in stock.timesteps:
        clean, noise = torch.rand(2, 3, 4, 4) * 2.4 - 1.2, torch.randn(2, 3, 4, 4)
        sample = stock.add_noise(clean, noise, t)
        outputs = {"epsilon": noise, "sample": clean, "v_prediction": stock.get_velocity(clean, noise, t)}
        output = torch.cat([outputs[stock.config.prediction_type], torch.rand(2, channels - 3, 4, 4)], dim=1)
        expected = stock.step(output, t, sample, generator=generator(), **stock_options).prev_sample
        found = ours.step(output, t, sample, generator=generator()).prev_sample
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("prediction_type", PREDICTIONS)
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("eta", [0, 0.4])
@pytest.mark.parametrize(
    "options",
    [{}, {"timestep_spacing": "trailing"}, COSINE, {**SCALED_LINEAR, "steps_offset": 1, "set_alpha_to_one": False}],
)
def test_equals_stock_ddim(prediction_type, limit, eta, options):
    stock = DDIMScheduler(prediction_type=prediction_type, **limit, **options)
    ours = GeneralizedDDIMScheduler.from_config(stock.config, eta=eta, timestep_spacing=stock.config.timestep_spacing)
    assert_same_steps(ours, stock, 10, eta=eta, use_clipped_model_output=True)


@pytest.mark.parametrize("prediction_type", PREDICTIONS)
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("variance_type", ["fixed_small", "fixed_large", "learned", "learned_range"])
def test_eta_one_equals_stock_ddpm(prediction_type, limit, variance_type):
    stock = DDPMScheduler(prediction_type=prediction_type, variance_type=variance_type, **limit)
    ours = GeneralizedDDIMScheduler.from_config(
        stock.config, eta=1, sigma_hat=variance_type == "fixed_large", timestep_spacing="leading"
    )
    assert_same_steps(ours, stock, 20, channels=6 if variance_type.startswith("learned") else 3)


@pytest.mark.parametrize("zero_snr", [False, True])
@pytest.mark.parametrize("name", ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"])
def test_schedules_equal_stock(name, zero_snr):
    stock = DDPMScheduler(beta_schedule=name, rescale_betas_zero_snr=zero_snr, prediction_type="v_prediction")
    ours = GeneralizedDDIMScheduler.from_config(stock.config)
    torch.testing.assert_close(ours.alphas_cumprod, stock.alphas_cumprod, atol=1e-7, rtol=1e-6)


def test_exp_and_trained_betas_equal_stock():
    stock = HeunDiscreteScheduler(beta_schedule="exp")
    assert torch.equal(GeneralizedDDIMScheduler.from_config(stock.config).betas, stock.betas)
    ours = GeneralizedDDIMScheduler(trained_betas=stock.betas[:300].numpy())
    assert torch.equal(ours.alphas_cumprod, stock.alphas_cumprod[:300])


@pytest.mark.parametrize("eta", [0, 0.2, 0.5, 0.9, 1])
def test_every_eta_keeps_the_marginals(eta):
    scheduler = GeneralizedDDIMScheduler(eta=eta, prediction_type="sample")
    scheduler.set_timesteps(7)
    clean = torch.full((100_000, 1), 0.7, dtype=torch.float64)
    sample = scheduler.add_noise(clean, torch.randn_like(clean), 999)
    for t, s in zip(scheduler.timesteps, scheduler.timesteps[1:], strict=False):
        mean, variance = scheduler.posterior(clean, sample, t)
        noise = torch.randn_like(clean)
        sample = scheduler.step(clean, t, sample, variance_noise=noise).prev_sample
        torch.testing.assert_close(sample, mean + variance.sqrt() * noise)
        alpha_bar = scheduler.alphas_cumprod[s].item()
        assert sample.mean().item() == pytest.approx(0.7 * alpha_bar**0.5, abs=0.012)
        assert sample.var().item() == pytest.approx(1 - alpha_bar, rel=0.02)


def test_posterior_at_eta_one_is_ddpms():
    scheduler, t = GeneralizedDDIMScheduler(eta=1), torch.tensor([100, 500])
    clean, sample = torch.randn(2, 2, 1)
    beta, now, before = (
        scheduler.betas[t, None],
        scheduler.alphas_cumprod[t, None],
        scheduler.alphas_cumprod[t - 1, None],
    )
    mean, variance = scheduler.posterior(clean, sample, t)
    expected = (before.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - before) * sample) / (1 - now)
    torch.testing.assert_close(mean, expected)
    torch.testing.assert_close(variance, beta * (1 - before) / (1 - now), rtol=1e-4, atol=0)


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("steps", [2, 10, 13, 256])
def test_each_step_lands_on_the_next_grid_entry(spacing, steps):
    scheduler = GeneralizedDDIMScheduler(timestep_spacing=spacing)
    scheduler.set_timesteps(steps)
    t = scheduler.timesteps
    clean, noise = torch.randn(2, steps, 3, dtype=torch.float64)
    landed = scheduler.step(noise, t, scheduler.add_noise(clean, noise, t)).prev_sample
    torch.testing.assert_close(landed, scheduler.add_noise(clean, noise, torch.cat([t[1:], torch.tensor([-1])])))


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("total", [1, 7, 1000])
def test_every_grid_has_exactly_n_valid_entries(spacing, total):
    scheduler = GeneralizedDDIMScheduler(num_train_timesteps=total, timestep_spacing=spacing, steps_offset=1)
    for steps in [*range(1, 64), 333, 501, 999, 1000][: total if total < 64 else None]:
        scheduler.set_timesteps(steps)
        t = scheduler.timesteps
        assert len(t) == steps and t[0] < total and t[-1] >= 0 and (t.diff() < 0).all()


@pytest.mark.parametrize("spacing", SPACINGS)
def test_one_step_starts_at_the_noisiest_level(spacing):
    scheduler = GeneralizedDDIMScheduler(timestep_spacing=spacing)
    scheduler.set_timesteps(1)
    assert scheduler.timesteps.tolist() == [999]


def test_quadratic_grid_is_the_papers():
    scheduler = GeneralizedDDIMScheduler(timestep_spacing="quadratic")
    scheduler.set_timesteps(10)
    assert scheduler.timesteps.tolist() == [800, 632, 483, 355, 246, 158, 88, 39, 9, 0]


def test_one_timestep_per_sample_equals_separate_steps():
    scheduler = GeneralizedDDIMScheduler(eta=0.5, variance_type="learned_range")
    scheduler.set_timesteps(timesteps=[999, 500, 0])
    assert scheduler.timesteps.tolist() == [999, 500, 0]
    output, (sample, noise) = torch.randn(3, 6, 2, 2), torch.randn(2, 3, 3, 2, 2)
    together = scheduler.step(output, scheduler.timesteps, sample, variance_noise=noise).prev_sample
    for i, t in enumerate([999, 500, 0]):
        alone = scheduler.step(output[[i]], t, sample[[i]], variance_noise=noise[[i]]).prev_sample
        torch.testing.assert_close(together[[i]], alone)


def test_configured_eta_survives_a_zero_and_yields_to_any_other():
    output, sample, noise = torch.randn(3, 1, 4)

    def step(configured, **passed):
        return GeneralizedDDIMScheduler(eta=configured).step(output, 500, sample, variance_noise=noise, **passed)[0]

    assert torch.equal(step(0.5, eta=0.0), step(0.5))
    assert torch.equal(step(0.5, eta=0.9), step(0.9))
    assert not torch.equal(step(0.5), step(0))


@pytest.mark.parametrize("eta", [1.01, -1, float("nan"), "0.5"])
def test_eta_out_of_range_is_refused(eta):
    with pytest.raises(ValueError, match="eta"):
        GeneralizedDDIMScheduler(eta=eta)
    with pytest.raises(ValueError, match="eta"):
        GeneralizedDDIMScheduler().step(torch.zeros(1), 5, torch.zeros(1), eta=eta)


@pytest.mark.parametrize("schedule", [{}, SCALED_LINEAR, COSINE, {"beta_schedule": "sigmoid"}])
@pytest.mark.parametrize("options", [{"eta": 0}, {"eta": 1}, {"sigma_hat": True}])
def test_zero_terminal_snr_stays_finite(schedule, options):
    schedule = {**schedule, "rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}
    scheduler = GeneralizedDDIMScheduler(**schedule, **options)
    for steps in (1, 2, 7, 50):
        assert solve(Mixture(**schedule), scheduler, torch.randn(1, 3, 8, 8), steps).isfinite().all()
    scheduler.set_timesteps(1000)
    assert scheduler.step(torch.ones(1000, 1), scheduler.timesteps, torch.ones(1000, 1)).prev_sample.isfinite().all()


def test_add_noise_in_bfloat16_adds_noise():
    zeros, ones = torch.zeros(10, 1, dtype=torch.bfloat16), torch.ones(10, 1, dtype=torch.bfloat16)
    scheduler = GeneralizedDDIMScheduler()
    expected = (1 - scheduler.alphas_cumprod[:10, None]).sqrt().bfloat16()
    assert torch.equal(scheduler.add_noise(zeros, ones, torch.arange(10)), expected)
    assert torch.equal(scheduler.get_velocity(ones, zeros, torch.arange(10)), -expected)
