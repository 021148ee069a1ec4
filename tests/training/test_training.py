import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from helpers import flags, launch_two, python, random_images, tiny_unet, weights
from huggingface_hub import ModelCard
from PIL import Image

import ddim_ext
from ddim_ext.data.sources import open_images
from ddim_ext.options import TrainOptions
from ddim_ext.training.architectures import new_unet
from ddim_ext.training.data import Updates
from ddim_ext.training.denoising import Denoising

SHORT = {"model_size": "tiny", "max_train_steps": 6, "train_batch_size": 4, "checkpointing_steps": 2}


@pytest.fixture(scope="module")
def trained(image_folder, tmp_path_factory):
    return ddim_ext.train(image_folder, **SHORT, output_dir=tmp_path_factory.mktemp("trained")).output_dir


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
def test_the_loss_vanishes_for_a_perfect_network(prediction_type):
    scheduler, (clean, noise) = DDPMScheduler(), torch.randn(2, 5, 1, 2, 2)

    def perfect(noisy, timesteps, _):
        torch.testing.assert_close(noisy, scheduler.add_noise(clean, noise, timesteps))
        velocity = scheduler.get_velocity(clean, noise, timesteps)
        return {"epsilon": noise, "sample": clean, "v_prediction": velocity}[prediction_type]

    objective = Denoising(None, ddim_ext.GeneralizedDDIMScheduler(prediction_type=prediction_type))
    assert objective.loss(perfect, {"clean": clean, "noise": noise, "uniform": torch.rand(5)}) < 1e-12


def test_training_learns_the_data_with_its_classes_channels_and_size(tmp_path):
    for label, shade in enumerate((40, 215)):
        (tmp_path / "data" / str(label)).mkdir(parents=True)
        Image.new("L", (8, 4), shade).save(tmp_path / "data" / str(label) / "image.png")
    options = {"model_size": "tiny", "class_conditional": True, "train_batch_size": 8, "learning_rate": 2e-3}
    ddim_ext.train(str(tmp_path / "data"), 200, **options, output_dir=tmp_path / "out")
    pipe = ddim_ext.GeneralizedDDIMPipeline.from_pretrained(tmp_path / "out")
    images = pipe(class_labels=[0, 1], output_type="pt").images
    assert images.shape == (2, 1, 4, 8)
    assert (images.mean((1, 2, 3)) * 255).tolist() == pytest.approx([40, 215], abs=20)


def test_a_run_leaves_a_pipeline_a_card_and_pictures(trained, image_folder):
    assert DDPMPipeline.from_pretrained(trained)(num_inference_steps=2).images[0].size == (8, 8)
    assert ModelCard.load(trained / "README.md").data.library_name == "diffusers"
    assert image_folder not in (trained / "README.md").read_text()
    assert len(list((trained / "previews").iterdir())) == 3 and (trained / "loss.png").exists()


def test_each_epoch_uses_each_example_once():
    updates = Updates(lambda draw: draw.indices, 10, 4, slice(None), seed=0, stage="")
    order = [index for update in range(5) for index in updates[update]]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]


def test_accumulation_and_workers_change_nothing(trained, image_folder, tmp_path):
    options = SHORT | {"train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    script = tmp_path / "script.py"  # with no main guard, as people write them
    script.write_text(f"import ddim_ext\nddim_ext.train({image_folder!r}, **{options}, output_dir='out')")
    assert (run := python(script, cwd=tmp_path)).returncode == 0, run.stderr
    torch.testing.assert_close(weights(tmp_path / "out"), weights(trained), atol=1e-5, rtol=0)


def test_two_ranks_give_the_weights_of_one(trained, image_folder, tmp_path):
    arguments = flags(dataset_name=image_folder, **SHORT | {"train_batch_size": 2}, output_dir=tmp_path)
    run = launch_two("-m", "ddim_ext", "train", *arguments)
    assert run.returncode == 0, run.stderr
    assert json.loads((tmp_path / "settings.json").read_text())["num_processes"] == 2
    torch.testing.assert_close(weights(tmp_path), weights(trained), atol=1e-5, rtol=0)


def test_processes_that_would_not_synchronise_are_refused(image_folder, tmp_path):
    arguments = flags(dataset_name=image_folder, **SHORT, output_dir=tmp_path / "out")
    run = launch_two("-m", "ddim_ext", "train", *arguments, synchronised=False)
    assert run.returncode and "would not synchronise" in run.stderr and not (tmp_path / "out").exists()


def test_kill_9_then_the_same_command_gives_an_unbroken_runs_weights(image_folder, tmp_path):
    DDPMPipeline(tiny_unet(dropout=0.2), DDPMScheduler()).save_pretrained(tmp_path / "base")
    options = {"model": tmp_path / "base", "max_train_steps": 40, "train_batch_size": 5, "checkpointing_steps": 3}
    ddim_ext.train(image_folder, **options, output_dir=tmp_path / "unbroken")
    folder = tmp_path / "broken"
    command = [
        sys.executable,
        "-m",
        "ddim_ext",
        "train",
        *flags(dataset_name=image_folder, **options, output_dir=folder),
    ]
    for sign, delay in [("previews/*6.png", random.Random(0).random() / 20), (".checkpoint.pt.*", 0)]:
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while process.poll() is None and not any(folder.glob(sign)):
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    ddim_ext.train(image_folder, **options, output_dir=folder)
    torch.testing.assert_close(weights(folder), weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(trained, image_folder, tmp_path, monkeypatch):
    factors, loss = iter([1, 1, 1, torch.nan]), Denoising.loss
    monkeypatch.setattr(Denoising, "loss", lambda *arguments: loss(*arguments) * next(factors))
    with pytest.raises(ValueError, match="not finite by update 4"):
        ddim_ext.train(image_folder, **SHORT, output_dir=tmp_path)
    monkeypatch.undo()
    assert len(torch.load(tmp_path / "checkpoint.pt")["losses"]) == 2
    ddim_ext.train(image_folder, **SHORT, output_dir=tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(trained), atol=0, rtol=0)


def test_bf16_keeps_float32_weights_near_the_exact_ones(trained, image_folder, tmp_path):
    ddim_ext.train(image_folder, **SHORT, mixed_precision="bf16", output_dir=tmp_path)
    gaps = torch.cat([(ours - weights(trained)[name]).flatten() for name, ours in weights(tmp_path).items()])
    assert gaps.dtype == torch.float32 and 0 < gaps.abs().mean() < 1e-4


def test_a_tracker_gets_the_losses(image_folder, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ddim_ext.train(image_folder, **SHORT, report_to="tensorboard", output_dir=tmp_path)
    events = EventAccumulator(str(tmp_path / "logs" / "ddim-ext")).Reload()
    assert [event.step for event in events.Scalars("loss/training")] == [2, 4, 6]


def test_another_run_and_the_base_model_are_never_overwritten(trained, checkpoint, image_folder):
    before = weights(trained)
    with pytest.raises(ValueError, match="other settings"):
        ddim_ext.train(image_folder, **SHORT, seed=1, output_dir=trained)
    with pytest.raises(ValueError, match="not from this job"):
        ddim_ext.train(image_folder, model=checkpoint, output_dir=checkpoint)
    torch.testing.assert_close(weights(trained), before, atol=0, rtol=0)


def test_bad_input_is_refused_before_training(checkpoint, image_folder, tmp_path):
    for name in ("empty", "grey"):
        (tmp_path / name).mkdir()
    random_images(1)[0].convert("L").save(tmp_path / "grey" / "image.png")
    for data, options, cause in [
        (tmp_path / "empty", {}, "holds no images"),
        (tmp_path / "grey", {"model": checkpoint}, "greyscale, but the model has 3 channels"),
        (tmp_path / "grey", {"class_conditional": True}, "folder named for its class"),
        (image_folder, {"push_to_hub": True}, "needs a Hub token"),
        (image_folder, {"report_to": "telegraph"}, "report_to"),
        (image_folder, {"train_batch_size": 0}, "train_batch_size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ddim_ext.train(str(data), **options, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("resolution", "attends"), [(256, True), (250, False), (299, False)])
def test_attention_is_left_out_where_an_odd_side_keeps_the_middle_large(image_folder, resolution, attends):
    images = open_images(image_folder)
    unet = new_unet(images, images.survey(), TrainOptions(image_folder, resolution=resolution, output_dir=""))
    assert unet.config.sample_size == resolution and (unet.mid_block.attentions[0] is not None) == attends
