"""What diffusers expects of any scheduler, for each of ours."""

import json

import diffusers
import numpy as np
import pytest
import torch
from helpers import generator, python, solve, tiny_unet
from mixtures import SCALED_LINEAR, Mixture
from pipelines import built

from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler

CLASSES = [GeneralizedDDIMScheduler, ProbabilityFlowScheduler]
VARIANTS = [
    (GeneralizedDDIMScheduler, {}),
    (GeneralizedDDIMScheduler, {"eta": 0.5, "timestep_spacing": "quadratic", "clip_sample": True}),
    (GeneralizedDDIMScheduler, {"sigma_hat": True}),
    (ProbabilityFlowScheduler, {}),
    (ProbabilityFlowScheduler, {"solver_order": 2, "timestep_spacing": "karras"}),
    (ProbabilityFlowScheduler, {"solver": "heun"}),
]


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"{variant[0].__name__}{variant[1]}")
def scheduler(request):
    return request.param[0](**request.param[1], **SCALED_LINEAR)


def public(config):
    return {key: value for key, value in config.items() if not key.startswith("_")}


@pytest.mark.parametrize("pipeline_class", [diffusers.DDPMPipeline, diffusers.DDIMPipeline])
def test_stock_pixel_pipelines_run_it_twice_alike(scheduler, pipeline_class):
    model = Mixture(**SCALED_LINEAR)
    pipe = pipeline_class(model, diffusers.DDIMScheduler())
    pipe.scheduler = scheduler
    source = generator()
    expected = solve(model, scheduler, torch.randn(2, 3, 8, 8, generator=source), 6, generator=source)
    for _ in range(2):
        images = pipe(batch_size=2, num_inference_steps=6, generator=generator(), output_type="np").images
        np.testing.assert_allclose(images, (expected / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1), atol=1e-6)


def test_ldm_pipeline_runs_it(scheduler):
    model, vqvae = Mixture(**SCALED_LINEAR), diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4).eval()
    pipe = diffusers.LDMPipeline(vqvae, model, scheduler)
    torch.manual_seed(1)
    images = pipe(num_inference_steps=4, output_type="np").images
    torch.manual_seed(1)
    latents = solve(model, scheduler, torch.randn(1, 3, 8, 8), 4)
    expected = vqvae.decode(latents / vqvae.config.scaling_factor).sample.detach()
    np.testing.assert_allclose(images, (expected / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"])
def test_stable_diffusion_runs_it(scheduler, name):
    run = built(name, scheduler)[0]
    first = run(scheduler, 5)
    assert first.isfinite().all() and torch.equal(first, run(scheduler, 5))
    if scheduler.config.timestep_spacing == "trailing" and scheduler.config.eta == 0:
        stock = diffusers.DDIMScheduler.from_config(scheduler.config)
        torch.testing.assert_close(first, run(stock, 5), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("strength", [0.3, 0.6])
def test_a_swap_keeps_the_meaning_of_strength(strength):
    stock, seen = diffusers.DDIMScheduler(**SCALED_LINEAR, timestep_spacing="trailing"), []
    run, pipe, _ = built("StableDiffusionImg2ImgPipeline", stock)
    pipe.unet.register_forward_pre_hook(lambda _, inputs: seen.append(int(inputs[1])))
    run(ProbabilityFlowScheduler.from_config(stock.config), 20, strength=strength)
    assert seen[0] == 1000 * strength - 1 and len(seen) == 20 * strength and seen == sorted(set(seen), reverse=True)


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "UniPCMultistep", "EulerDiscrete", "LCM"])
def test_a_swap_to_stock_and_back_changes_nothing(scheduler, name, tmp_path):
    stock = getattr(diffusers, f"{name}Scheduler").from_config(scheduler.config)
    stock.set_timesteps(5)
    assert torch.equal(stock.betas, scheduler.betas)
    stock.save_pretrained(tmp_path)
    for back in (type(scheduler).from_config(stock.config), type(scheduler).from_pretrained(tmp_path)):
        assert public(back.config) == public(scheduler.config)


def test_a_saved_stock_pipeline_reloads_after_a_bare_import(tmp_path):
    diffusers.DDPMPipeline(tiny_unet(), GeneralizedDDIMScheduler(eta=0.3)).save_pretrained(tmp_path / "ddim")
    diffusers.DDPMPipeline(tiny_unet(), ProbabilityFlowScheduler(solver="heun")).save_pretrained(tmp_path / "ode")
    script = """
import ddim_ext, diffusers
ddim, ode = (diffusers.DiffusionPipeline.from_pretrained(name).scheduler for name in ("ddim", "ode"))
print(type(ddim).__name__, ddim.config.eta, type(ode).__name__, ode.config.solver)
"""
    assert python("-c", script, cwd=tmp_path).stdout == "GeneralizedDDIMScheduler 0.3 ProbabilityFlowScheduler heun\n"


@pytest.mark.parametrize("ours", CLASSES)
@pytest.mark.parametrize("name", ["LCM", "TCD", "HeunDiscrete", "PNDM", "DPMSolverMultistep", "DDPM"])
def test_from_config_takes_the_model_and_not_the_sampler(ours, name, tmp_path):
    stock = getattr(diffusers, f"{name}Scheduler")()
    found = ours.from_config(stock.config)
    assert torch.equal(found.betas, stock.betas)
    assert found.config.timestep_spacing == ours().config.timestep_spacing
    stock.save_pretrained(tmp_path)
    assert public(ours.from_pretrained(tmp_path).config) == public(found.config)


@pytest.mark.parametrize("ours", CLASSES)
def test_an_old_config_gives_what_its_resaved_copy_gives(ours, tmp_path):
    old = {"_class_name": "DDPMScheduler", "clip_sample": True, "variance_type": "fixed_large"}
    diffusers.DDPMScheduler.from_config(old).save_pretrained(tmp_path)
    found = ours.from_config(old)
    assert public(found.config) == public(ours.from_pretrained(tmp_path).config)
    assert not found.config.get("sigma_hat") and not found.config.get("eta")


@pytest.mark.parametrize("ours", CLASSES)
def test_a_config_without_clip_sample_does_not_clip(ours):
    assert not ours.from_config(diffusers.EulerDiscreteScheduler().config).config.clip_sample
    assert not ours.from_config({"_class_name": "DDIMScheduler", **SCALED_LINEAR}).config.clip_sample


@pytest.mark.parametrize("ours", CLASSES)
@pytest.mark.parametrize(
    "stock",
    [
        diffusers.IPNDMScheduler(),
        diffusers.CogVideoXDDIMScheduler(),
        diffusers.UniPCMultistepScheduler(use_flow_sigmas=True),
        diffusers.EulerDiscreteScheduler(timestep_type="continuous"),
    ],
    ids=lambda stock: type(stock).__name__,
)
def test_a_config_that_we_cannot_honour_is_refused(ours, stock):
    with pytest.raises(ValueError, match=r"cannot honour|no beta schedule"):
        ours.from_config(stock.config)


@pytest.mark.parametrize("ours", CLASSES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timestep_spaceing": "leading"}, "no option timestep_spaceing"),
        ({"timestep_spacing": "cubic"}, "timestep_spacing"),
        ({"beta_schedule": "cubic"}, "beta_schedule"),
        ({"prediction_type": "flow_prediction"}, "prediction_type"),
        ({"rescale_betas_zero_snr": True}, "zero terminal SNR"),
        ({"trained_betas": [0.1, 0.2]}, "2 entries"),
        ({"trained_betas": [0.1, 1.5], "num_train_timesteps": 2}, "between 0 and 1"),
        ({"clip_sample": "false"}, "clip_sample"),
        ({"num_train_timesteps": "1000"}, "num_train_timesteps"),
    ],
)
def test_a_bad_option_is_named(ours, options, message):
    with pytest.raises(ValueError, match=message):
        ours.from_config(diffusers.DDPMScheduler().config, **options)


@pytest.mark.parametrize(
    "grid",
    [{"num_inference_steps": n} for n in (0, -1, 1001, 2.5)] + [{"timesteps": t} for t in ([], [1, 2], [5, 5], [1000])],
)
def test_a_bad_grid_is_refused(scheduler, grid):
    with pytest.raises(ValueError, match=next(iter(grid))):
        scheduler.set_timesteps(**grid)


def test_a_saved_config_may_be_edited_and_a_newer_one_is_refused(tmp_path):
    GeneralizedDDIMScheduler(eta=0.2).save_pretrained(tmp_path)
    path = tmp_path / "scheduler_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"eta": 0.7}))
    assert GeneralizedDDIMScheduler.from_pretrained(tmp_path).config.eta == 0.7
    path.write_text(json.dumps(config | {"_ddim_ext": {"format_version": 2}}))
    with pytest.raises(ValueError, match="upgrade ddim-ext"):
        GeneralizedDDIMScheduler.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_step_keeps_the_dtype_and_its_inputs(scheduler, dtype):
    scheduler.set_timesteps(3)
    output, sample = torch.randn(2, 1, 3, 2, 2).to(dtype)
    before = output.clone(), sample.clone()
    for t in scheduler.timesteps:
        assert scheduler.step(output, t, sample).prev_sample.dtype == dtype
    assert torch.equal(output, before[0]) and torch.equal(sample, before[1])


def test_step_never_reads_from_the_device(scheduler):
    scheduler.set_timesteps(5, device="meta")  # any read of a meta tensor raises
    sample = torch.empty(2, 3, 4, 4, device="meta")
    for t in scheduler.timesteps:
        sample = scheduler.step(sample, t, sample).prev_sample
    assert sample.is_meta


def test_step_compiles_to_one_graph(scheduler):
    output, start = torch.randn(2, 2, 3, 4, 4)

    def run(step):
        scheduler.set_timesteps(12)
        torch.manual_seed(0)
        sample = start
        for t in scheduler.timesteps:
            sample = step(output, t, sample, return_dict=False)[0]
        return sample

    torch.compiler.reset()
    compiled = torch.compile(scheduler.step, fullgraph=True, backend="eager")
    torch.testing.assert_close(run(compiled), run(scheduler.step), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheduler_class", [GeneralizedDDIMScheduler, ProbabilityFlowScheduler])
def test_asking_for_a_grid_again_gives_a_fresh_one(scheduler_class):
    scheduler, model, noise = scheduler_class(), Mixture(), torch.randn(2, 3, 8, 8)
    expected = solve(model, scheduler, noise, 5)
    for meddle in (
        lambda: solve(model, scheduler, noise, 5, scheduler.timesteps[:2]),
        lambda: scheduler.timesteps.zero_(),
        lambda: scheduler.set_timesteps(timesteps=[500, 3]),
        lambda: scheduler.set_timesteps(4),
    ):
        meddle()
        assert solve(model, scheduler, noise, 5).equal(expected)
    with pytest.raises(ValueError, match="whole number"):
        scheduler.set_timesteps(5.0)
    scheduler.register_to_config(timestep_spacing="leading")
    scheduler.set_timesteps(5)
    assert scheduler.timesteps.tolist() == [800, 600, 400, 200, 0]
