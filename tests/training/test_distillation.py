import re

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline
from helpers import ROOT, flags, generator, launch_two, rmse, solve, tiny_unet, weights
from mixtures import COSINE, Mixture

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.options import DistillOptions
from ddim_ext.training.halving import Halving
from ddim_ext.training.loop import Trainer
from ddim_ext.training.students import plan_students

SHORT = {"target_steps": 2, "steps_per_stage": 4, "train_batch_size": 4, "num_eval_images": 2, "checkpointing_steps": 2}


def students(teacher, **options):
    return plan_students(teacher, DistillOptions("", output_dir="", **options))


@pytest.mark.parametrize(
    "schedule",
    [{}, {"prediction_type": "sample", **COSINE}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}],
)
@pytest.mark.parametrize("steps", [1, 4, 250])
def test_one_student_step_lands_on_the_teachers_two(schedule, steps):
    model = Mixture(**schedule)
    (student,) = students(GeneralizedDDIMScheduler(**schedule), start_steps=2 * steps, target_steps=steps)
    halving = Halving(None, lambda x, t, _=None: model(x, t).sample, student)
    fine = GeneralizedDDIMScheduler.from_config(student.config)
    fine.set_timesteps(2 * steps)
    takes_x0 = GeneralizedDDIMScheduler.from_config(student.config, prediction_type="sample")
    takes_x0.set_timesteps(steps)
    for index in (0, steps - 1):
        t, noisy = student.timesteps[index].expand(2), torch.randn(2, 3, 8, 8)
        target = halving.target(noisy, t)
        expected = solve(model, fine, noisy, timesteps=fine.timesteps[2 * index : 2 * index + 2])
        torch.testing.assert_close(takes_x0.step(target, t, noisy).prev_sample, expected, atol=1e-5, rtol=0)
        assert target.abs().max() < 10


def test_a_lower_top_level_stands_for_the_teachers_whole_path():
    model, whole, noise = Mixture(components=1, mean=0.8), GeneralizedDDIMScheduler(), torch.randn(2, 3, 8, 8)
    student = students(whole, start_steps=64, target_steps=32)[0]
    assert len(student) == 832
    target = Halving(None, lambda x, t, _=None: model(x, t).sample, student, whole).target(
        noise, torch.tensor([831, 831])
    )
    mean = student.posterior(target, noise, 831)[0]
    assert rmse(mean, model.gaussian_flow(noise, *whole.family.sigma_bars[[999, 805]])) < 1e-3


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [32, 16, 8, 4]), ({"target_steps": 3}, [24, 12, 6, 3]), ({"target_steps": 5, "method": "trajectory"}, [5])],
)
def test_default_stages_divide_the_schedule(options, expected):
    planned = students(GeneralizedDDIMScheduler(), **options)
    assert [each.default_steps for each in planned] == expected
    assert all(len(each) % each.default_steps == 0 for each in planned)


@pytest.mark.parametrize(
    "options",
    [{"start_steps": 12}, {"start_steps": 4}, {"start_steps": 2}, {"start_steps": 1024}, {"target_steps": 900}],
)
def test_an_unreachable_step_count_is_refused(checkpoint, image_folder, options, tmp_path):
    with pytest.raises(ValueError, match=r"never reaches|do not fit"):
        ddim_ext.distill(checkpoint, image_folder, **options, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def distilled(checkpoint, image_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    return ddim_ext.distill(checkpoint, image_folder, **SHORT, start_steps=8, output_dir=folder)


def assert_plain_diffusers_agrees(folder, steps):
    ours = GeneralizedDDIMPipeline.from_pretrained(folder, precision="fp32")(generator=generator(), output_type="pt")
    plain = DiffusionPipeline.from_pretrained(folder)(
        num_inference_steps=steps, generator=generator(), output_type="pt"
    )
    torch.testing.assert_close(ours.images, plain.images, atol=1e-3, rtol=0)


def test_every_stage_is_usable_and_knows_its_steps(distilled, tmp_path):
    folder = distilled.output_dir
    assert [row["steps"] for row in distilled.figures] == [4, 2]
    for student, steps in [(folder / "stages" / "steps-4", 4), (folder / "stages" / "steps-2", 2), (folder, 2)]:
        assert_plain_diffusers_agrees(student, steps)
    assert ddim_ext.sample(str(folder), 1, tmp_path).calls_per_image == 2


def test_the_cards_snippet_runs(distilled, monkeypatch):
    monkeypatch.chdir(distilled.output_dir / "stages" / "steps-4")
    exec(re.search(r"```python\n(.*?)```", open("README.md").read(), re.DOTALL)[1])  # noqa: PTH123, SIM115
    assert (distilled.output_dir / "stages" / "steps-4" / "image.png").exists()


@pytest.mark.parametrize("method", ["progressive", "trajectory"])
def test_a_student_teaches_the_next(distilled, image_folder, method, tmp_path):
    teacher = str(distilled.output_dir / "stages" / "steps-4")
    result = ddim_ext.distill(teacher, image_folder, method, **SHORT | {"target_steps": 1}, output_dir=tmp_path)
    assert [row["steps"] for row in result.figures] == ([2, 1] if method == "progressive" else [1])
    assert_plain_diffusers_agrees(tmp_path, 1)


@pytest.mark.parametrize("method", ["progressive", "trajectory"])
def test_a_conditional_student_beats_its_teacher(conditional_checkpoint, image_folder, method, tmp_path):
    options = SHORT | {
        "steps_per_stage": 80,
        "start_steps": 4,
        "target_steps": 1,
        "num_eval_images": 6,
        "checkpointing_steps": 99,
    }
    last = ddim_ext.distill(conditional_checkpoint, image_folder, method, **options, output_dir=tmp_path).figures[-1]
    assert last["student error"] < 0.8 * last["teacher error"]


def test_a_learned_variance_teacher_gives_a_student_that_stock_ddim_runs(tmp_path):
    scheduler = DDPMScheduler(variance_type="learned_range", beta_schedule="sigmoid")
    DDPMPipeline(tiny_unet(out_channels=6), scheduler).save_pretrained(tmp_path / "teacher")
    ddim_ext.distill(str(tmp_path / "teacher"), method="trajectory", **SHORT, output_dir=tmp_path / "student")
    assert_plain_diffusers_agrees(tmp_path / "student", 2)


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_a_stopped_run_resumes_in_its_stage(distilled, checkpoint, image_folder, stop, tmp_path, monkeypatch):
    left, update = iter(range(stop - 1)), Trainer._update

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return update(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_update", interrupted)
        ddim_ext.distill(checkpoint, image_folder, **SHORT, start_steps=8, output_dir=tmp_path)
    ddim_ext.distill(checkpoint, image_folder, **SHORT, start_steps=8, output_dir=tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(distilled.output_dir), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["progressive", "trajectory"])
def test_the_script_on_two_ranks_gives_the_weights_of_one(conditional_checkpoint, image_folder, method, tmp_path):
    options = SHORT | {
        "teacher": conditional_checkpoint,
        "dataset_name": image_folder,
        "method": method,
        "start_steps": 8,
    }
    ddim_ext.distill(**options, output_dir=tmp_path / "one")
    run = launch_two(ROOT / "distill.py", *flags(**options | {"train_batch_size": 2}, output_dir=tmp_path / "two"))
    assert run.returncode == 0, run.stderr
    assert '"num_processes": 2' in (tmp_path / "two" / "settings.json").read_text()
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-5, rtol=0)


def test_the_teacher_is_never_overwritten(checkpoint, image_folder):
    with pytest.raises(ValueError, match="not from this job"):
        ddim_ext.distill(checkpoint, image_folder, **SHORT, output_dir=checkpoint)
    assert type(GeneralizedDDIMPipeline.from_pretrained(checkpoint).scheduler) is ProbabilityFlowScheduler
