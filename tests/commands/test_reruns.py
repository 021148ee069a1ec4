"""A job that is run again gives a fresh run's result, or refuses. With nothing changed, it goes on."""

import json
import random
import shutil

import pytest
import torch
from helpers import random_images, read_pngs, weights
from safetensors.torch import load_file, save_file

import ddim_ext
from ddim_ext.training.loop import Trainer

EXACT = {"precision": "fp32", "device": "cpu"}
SHORT = {"train_batch_size": 12, "mixed_precision": "no", "device": "cpu"}


def figures(rows):
    return [{key: value for key, value in row.items() if key != "seconds_per_image"} for row in rows]


def sample(model, data, out):
    ddim_ext.sample(model, 2, out, num_inference_steps=2, **EXACT)
    return read_pngs(out).tolist()


def invert(model, data, out):
    return load_file(ddim_ext.invert(model, data, output_dir=out, num_inference_steps=2, **EXACT).latents_file)[
        "latents"
    ].tolist()


def sweep(model, data, out):
    return figures(ddim_ext.sweep(model, "ddim", 2, 1, output_dir=out, **EXACT).rows)


def calibrate(model, data, out):
    from ddim_ext.commands.calibrate import write_calibration

    return write_calibration(model, 1, 900, out, **EXACT).figures


def train(model, data, out):
    return ddim_ext.train(data, 1, model, **SHORT, output_dir=out).figures


def distill(model, data, out):
    short = {"start_steps": 2, "target_steps": 1, "steps_per_stage": 1, "num_eval_images": 1}
    return ddim_ext.distill(model, data, **short, **SHORT, output_dir=out).figures


def set_key(name, key, *values):
    def edit(model, data, chance):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {key: chance.choice(values)}))

    return edit


def change_a_weight(model, data, chance):
    tensors = {name: each.clone() for name, each in weights(model).items()}
    tensors[chance.choice(sorted(tensors))] += 0.1
    save_file(tensors, model / "unet" / "diffusion_pytorch_model.safetensors")


def change_a_picture(model, data, chance):
    random_images(1, seed=chance.randrange(1, 99))[0].save(chance.choice(sorted(data.glob("class*/*.png"))))


def move_a_picture(model, data, chance):
    """To the next class, which leaves the order of the files as it was."""
    (data / "class0" / "03.png").rename(data / "class1" / "03.png")


def add_labels(model, data, chance):
    rows = [f"{path.relative_to(data).as_posix()},class{int(path.stem) % 3}" for path in data.glob("class*/*.png")]
    (data / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))


MODEL_EDITS = [
    change_a_weight,
    set_key("scheduler/scheduler_config.json", "prediction_type", "sample"),
    set_key("scheduler/scheduler_config.json", "beta_schedule", "linear", "scaled_linear"),
    set_key("scheduler/scheduler_config.json", "num_train_timesteps", 500),
    set_key("unet/config.json", "freq_shift", 1),
    set_key("unet/config.json", "act_fn", "gelu", "mish"),
    set_key("unet/config.json", "attention_head_dim", 4, 8),
    set_key("unet/config.json", "norm_num_groups", 2),
]
DATA_EDITS = [change_a_picture, move_a_picture, add_labels]


@pytest.mark.parametrize("job", [sample, invert, sweep, calibrate, train, distill])
def test_a_rerun_after_any_edit_is_fresh_or_refused(job, conditional_checkpoint, image_folder, tmp_path):
    def inputs(name):
        return shutil.copytree(conditional_checkpoint, tmp_path / name / "model"), shutil.copytree(
            image_folder, tmp_path / name / "data"
        )

    model, data = inputs("first")
    out, chance = data / "out", random.Random(job.__name__)
    first = job(str(model), str(data), out)
    assert job(str(model), str(data), out) == first
    for number, edit in enumerate(MODEL_EDITS + DATA_EDITS * (job in (invert, train, distill))):
        model, data = inputs(str(number))
        edit(model, data, chance)
        try:
            again = job(str(model), str(data), out)
        except ValueError as error:
            assert "start a new folder" in str(error)
        else:
            assert again == job(str(model), str(data), tmp_path / str(number) / "fresh")
    model, data = inputs("moved")
    set_key("unet/config.json", "_diffusers_version", "9.0.0")(model, data, chance)
    assert job(str(model), str(data), shutil.move(out, tmp_path / "moved" / "out")) == first


@pytest.mark.parametrize("keeps_checkpoint", [True, False])
def test_a_finished_run_goes_on_to_more_updates(checkpoint, image_folder, tmp_path, monkeypatch, keeps_checkpoint):
    ddim_ext.train(image_folder, 2, checkpoint, **SHORT, learning_rate=0.01, output_dir=tmp_path)
    if not keeps_checkpoint:
        (tmp_path / "checkpoint.pt").unlink()
    finished, seen, update = weights(tmp_path)["conv_in.weight"].clone(), [], Trainer._update

    def watched(trainer, objective, batch, optimizer):
        seen.append((optimizer.param_groups[0]["lr"], trainer.unet.conv_in.weight.detach().clone()))
        return update(trainer, objective, batch, optimizer)

    monkeypatch.setattr(Trainer, "_update", watched)
    result = ddim_ext.train(image_folder, 4, checkpoint, **SHORT, learning_rate=0.01, output_dir=tmp_path)
    assert [rate for rate, _ in seen] == pytest.approx([0.005, 0.0025]) and result.figures[0]["updates"] == 4
    assert (seen[0][1] - finished).abs().max() < 0.002 and not weights(tmp_path)["conv_in.weight"].equal(finished)
    with pytest.raises(ValueError, match="has had 4 updates"):
        ddim_ext.train(image_folder, 3, checkpoint, **SHORT, learning_rate=0.01, output_dir=tmp_path)


def test_a_student_named_as_a_scheduler_runs_its_own_weights(checkpoint, tmp_path):
    short = {"method": "trajectory", "target_steps": 2, "steps_per_stage": 2, "num_eval_images": 1, "num_paths": 2}
    student = str(
        ddim_ext.distill(checkpoint, **short, **SHORT, learning_rate=0.01, output_dir=tmp_path / "student").output_dir
    )
    (row,) = ddim_ext.sweep(checkpoint, student, 5, 2, output_dir=tmp_path / "sweep", **EXACT).rows
    (cell,) = (tmp_path / "sweep" / "cells").iterdir()
    ddim_ext.sample(student, 2, tmp_path / "alone", **EXACT)
    ddim_ext.sample(checkpoint, 2, tmp_path / "named", scheduler=student, **EXACT)
    expected = read_pngs(tmp_path / "alone")
    assert row["calls"] == 2 and (load_file(cell)["images"].permute(0, 2, 3, 1).numpy() == expected).all()
    assert (read_pngs(tmp_path / "named") == expected).all()
    with pytest.raises(ValueError, match="needs that one's weights"):
        ddim_ext.sample(checkpoint, scheduler=f"{student}/scheduler")


@pytest.mark.parametrize("job", [sample, train, distill])
def test_a_job_leaves_the_global_generator_alone(job, conditional_checkpoint, image_folder, tmp_path):
    before = torch.get_rng_state()
    job(conditional_checkpoint, image_folder, tmp_path)
    assert torch.get_rng_state().equal(before)
