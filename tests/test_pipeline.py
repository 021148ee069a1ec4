import copy
import json
import shutil

import diffusers
import pytest
import torch
from helpers import generator, random_images, rmse, solve, tiny_unet
from mixtures import COSINE, Mixture

from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler


@pytest.fixture
def pipe(checkpoint):
    return GeneralizedDDIMPipeline.from_pretrained(checkpoint, precision="fp32")


def run(pipe, **options):
    return pipe(**{"num_inference_steps": 4, "generator": generator(), "output_type": "pt"} | options).images


def test_flat_and_nested_checkpoints_load_alike(checkpoint, pipe, tmp_path):
    for part in ("unet", "scheduler"):
        shutil.copytree(f"{checkpoint}/{part}", tmp_path, dirs_exist_ok=True)
    flat = GeneralizedDDIMPipeline.from_pretrained(tmp_path, precision="fp32")
    assert type(flat.scheduler) is ProbabilityFlowScheduler and flat.scheduler.config.beta_end == 0.005
    assert torch.equal(run(flat), run(pipe))


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "UniPCMultistep", "EulerDiscrete", "HeunDiscrete", "PNDM"])
def test_any_stock_scheduler_runs_as_in_a_plain_loop(pipe, name):
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)
    noise = torch.randn(2, 3, 8, 8)
    found = run(pipe, latents=noise, output_type="latent")
    pipe.scheduler.set_timesteps(4)
    options = {"generator": generator()} if name == "DDPM" else {}
    with torch.no_grad():
        expected = solve(pipe.unet, pipe.scheduler, noise * pipe.scheduler.init_noise_sigma, **options)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_a_stock_grid_whose_first_timestep_repeats_runs_from_its_start(pipe):
    pipe.scheduler = diffusers.UniPCMultistepScheduler(**COSINE, use_karras_sigmas=True)
    assert run(pipe, num_inference_steps=10).isfinite().all()
    assert pipe.scheduler.timesteps[0] == pipe.scheduler.timesteps[1] and pipe.scheduler.step_index == 10


def test_output_types_agree(pipe):
    tensor, array, images = (run(pipe, batch_size=2, output_type=kind) for kind in ("pt", "np", "pil"))
    assert tensor.shape == (2, 3, 8, 8) and tensor.min() >= 0 and tensor.max() <= 1
    assert torch.equal(tensor, torch.from_numpy(array).permute(0, 3, 1, 2))
    assert images == pipe.numpy_to_pil(array)


def test_a_list_of_generators_makes_each_image_independent(pipe):
    pipe.scheduler = GeneralizedDDIMScheduler.from_config(pipe.scheduler.config, eta=1)
    together = run(pipe, generator=[generator(1), generator(2)])
    torch.testing.assert_close(together[1:], run(pipe, generator=[generator(2)]), atol=1e-4, rtol=0)


def test_the_callback_sees_each_step_and_may_replace_the_state(pipe):
    seen = []

    def blank(_, index, timestep, tensors):
        seen.append((index, int(timestep)))
        return {"latents": torch.zeros_like(tensors["latents"])}

    assert (run(pipe, callback_on_step_end=blank) == 0.5).all()
    assert seen == list(enumerate(pipe.scheduler.timesteps.tolist()))


def test_class_labels(conditional_checkpoint, pipe):
    conditional = GeneralizedDDIMPipeline.from_pretrained(conditional_checkpoint, precision="fp32")
    noise = torch.randn(1, 3, 8, 8)
    both = run(conditional, latents=noise.repeat(2, 1, 1, 1), class_labels=[0, 2])
    assert rmse(both[:1], both[1:]) > 1e-3
    torch.testing.assert_close(both[1:], run(conditional, latents=noise, class_labels=2), atol=1e-4, rtol=0)
    for model, labels in [(conditional, None), (conditional, 3), (conditional, -1), (pipe, 0)]:
        with pytest.raises(ValueError, match="label"):
            run(model, class_labels=labels)


@pytest.mark.parametrize("scheduler", [ProbabilityFlowScheduler, GeneralizedDDIMScheduler, diffusers.DDIMScheduler])
def test_a_learned_variance_output_is_split(scheduler):
    config = diffusers.DDPMScheduler(variance_type="learned_range").config
    assert run(GeneralizedDDIMPipeline(tiny_unet(out_channels=6), scheduler.from_config(config))).shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    "options",
    [{"num_inference_steps": 0}, {"batch_size": 0}, {"output_type": "jpeg"}, {"latents": torch.zeros(1, 2, 8, 8)}],
)
def test_bad_arguments_are_named(pipe, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run(pipe, **options)


def test_the_users_model_is_left_as_it_was(pipe):
    pipe.precision = "bf16"
    pipe.unet.train()
    before = {name: (value.clone(), value.stride()) for name, value in pipe.unet.state_dict().items()}
    layout = repr(pipe.unet)
    run(pipe)
    assert repr(pipe.unet) == layout and all(module.training for module in pipe.unet.modules())
    for name, value in pipe.unet.state_dict().items():
        assert torch.equal(value, before[name][0]) and value.stride() == before[name][1]
    assert torch.equal(run(copy.deepcopy(pipe)), run(pipe))


def test_changed_weights_are_noticed(pipe):
    run(pipe)
    other = tiny_unet(seed=1)
    for ours, theirs in zip(pipe.unet.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)  # as EMA does
    found = run(pipe)
    pipe.unet = other
    torch.testing.assert_close(found, run(pipe), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scheduler", "stock_name"),
    [
        (ProbabilityFlowScheduler(solver_order=2, beta_schedule="sigmoid"), "DPMSolverMultistepScheduler"),
        (GeneralizedDDIMScheduler(timestep_spacing="quadratic", **COSINE), "DDIMScheduler"),
        (GeneralizedDDIMScheduler(sigma_hat=True, trained_betas=[0.01] * 50), "DDPMScheduler"),
    ],
)
def test_what_we_save_loads_as_ours_and_in_plain_diffusers(scheduler, stock_name, tmp_path):
    pipe = GeneralizedDDIMPipeline(tiny_unet(), scheduler)
    pipe.save_pretrained(tmp_path)
    assert "ddim_ext" not in (tmp_path / "model_index.json").read_text()
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert type(plain.scheduler).__name__ == stock_name and torch.equal(plain.scheduler.betas, scheduler.betas)
    assert len(plain(num_inference_steps=2).images) == 1
    assert torch.equal(run(GeneralizedDDIMPipeline.from_pretrained(tmp_path)), run(pipe))


def test_a_scheduler_swapped_out_before_saving_stays_out(tmp_path):
    stock = diffusers.DDPMScheduler.from_config(GeneralizedDDIMScheduler(eta=1).config)
    diffusers.DDPMPipeline(tiny_unet(), stock).save_pretrained(tmp_path)
    assert type(GeneralizedDDIMPipeline.from_pretrained(tmp_path).scheduler) is ProbabilityFlowScheduler


INVERTIBLE = [
    (ProbabilityFlowScheduler, {}),
    (ProbabilityFlowScheduler, {"solver": "heun", "timestep_spacing": "karras"}),
    (GeneralizedDDIMScheduler, {"timestep_spacing": "linspace"}),
    (GeneralizedDDIMScheduler, {"timestep_spacing": "quadratic", "clip_sample": True, "set_alpha_to_one": False}),
]


@pytest.mark.parametrize(("scheduler_class", "options"), INVERTIBLE)
@pytest.mark.parametrize(
    "schedule",
    [{}, {"prediction_type": "sample"}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}],
)
def test_inversion_undoes_sampling(scheduler_class, options, schedule):
    pipe = GeneralizedDDIMPipeline(Mixture(variance=0.03, **schedule), scheduler_class(**options, **schedule))
    images = run(pipe, batch_size=2, num_inference_steps=50)
    coarse, fine = (rmse(run(pipe, latents=pipe.invert(images, n), num_inference_steps=n), images) for n in (20, 200))
    assert fine < min(coarse / 3, 0.5 / 255)


def test_inversion_finds_the_noise():
    pipe, noise = GeneralizedDDIMPipeline(Mixture(variance=0.03), ProbabilityFlowScheduler()), torch.randn(2, 3, 8, 8)
    assert rmse(pipe.invert(run(pipe, latents=noise, num_inference_steps=50), 50), noise) < 0.02


def test_a_stochastic_sampler_cannot_be_inverted(pipe):
    pipe.scheduler = GeneralizedDDIMScheduler(eta=0.5)
    with pytest.raises(ValueError, match="eta=0"):
        pipe.invert(random_images(1))


def test_interpolation_ends_on_the_reconstructions(pipe):
    images = random_images(2, size=20)
    frames = pipe.interpolate(*images, num_frames=5, num_inference_steps=4, output_type="pt")
    assert len(frames) == 5
    torch.testing.assert_close(frames[[0, -1]], run(pipe, latents=pipe.invert(images, 4)), atol=1e-3, rtol=0)


def test_an_edit_to_the_saved_model_description_holds(tmp_path):
    GeneralizedDDIMPipeline(tiny_unet(), ProbabilityFlowScheduler(solver="heun")).save_pretrained(tmp_path)
    path = tmp_path / "scheduler" / "scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"prediction_type": "v_prediction"}))
    config = GeneralizedDDIMPipeline.from_pretrained(tmp_path).scheduler.config
    assert (config.prediction_type, config.solver) == ("v_prediction", "heun")


@pytest.mark.parametrize("clips", [True, False])
def test_the_ode_solver_passes_on_the_checkpoints_clipping(clips, tmp_path):
    ode = ProbabilityFlowScheduler.from_config(diffusers.DDPMScheduler(clip_sample=clips).config)
    GeneralizedDDIMPipeline(tiny_unet(), ode).save_pretrained(tmp_path)
    reloaded = GeneralizedDDIMPipeline.from_pretrained(tmp_path).scheduler
    assert not ode.config.clip_sample and not reloaded.config.clip_sample
    for following in (GeneralizedDDIMScheduler, diffusers.DDPMScheduler):
        assert following.from_config(reloaded.config).config.clip_sample is clips


def test_a_pipeline_made_under_inference_mode_runs(checkpoint, pipe):
    with torch.inference_mode():
        found = run(GeneralizedDDIMPipeline.from_pretrained(checkpoint, precision="fp32"))
    assert torch.equal(found, run(pipe))
