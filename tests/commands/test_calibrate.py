import json
import shutil

import pytest
import torch
from helpers import read_pngs, tiny_unet

import ddim_ext
from ddim_ext import CalibratedScheduler, GeneralizedDDIMPipeline
from ddim_ext.cli import main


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


def test_a_calibration_is_identified_in_settings_and_not_copied(folder, tmp_path):
    ddim_ext.sample(str(folder), 1, tmp_path)
    assert (tmp_path / "settings.json").stat().st_size < 3000 < (folder / "scheduler_config.json").stat().st_size


def test_a_calibration_follows_its_model_and_no_correction_to_it(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "old" / "models" / "mine")
    arguments = ["--num_inference_steps", "1", "--max_network_calls", "900"]
    main(["calibrate", str(model), *arguments, "--output_dir", str(tmp_path / "old" / "calibration")])
    new = shutil.move(tmp_path / "old", tmp_path / "new")
    assert GeneralizedDDIMPipeline.from_pretrained(new / "calibration").scheduler.step_counts == [1]
    settings = new / "calibration" / "settings.json"
    settings.write_text(settings.read_text().replace("model_from_here", "unknown"))  # as in version 1
    assert GeneralizedDDIMPipeline.from_pretrained(new / "calibration").scheduler.step_counts == [1]

    config = new / "models" / "mine" / "scheduler" / "scheduler_config.json"
    config.write_text(config.read_text().replace("epsilon", "v_prediction"))
    shutil.copy(new / "calibration" / "scheduler_config.json", config.parent.parent)
    for name in ("calibration", "models/mine"):
        with pytest.raises(ValueError, match="another noise schedule or prediction_type"):
            GeneralizedDDIMPipeline.from_pretrained(new / name)
    assert ddim_ext.sample(str(new / "models" / "mine"), 1, tmp_path / "out", scheduler="ode").num_new == 1


def test_the_scheduler_that_was_saved_last_is_the_one_that_loads(folder, conditional_checkpoint, tmp_path):
    pipe, calibration = (
        GeneralizedDDIMPipeline.from_pretrained(conditional_checkpoint),
        CalibratedScheduler.from_pretrained(folder),
    )
    for saved in (pipe, calibration, pipe):
        saved.save_pretrained(tmp_path)
        assert isinstance(GeneralizedDDIMPipeline.from_pretrained(tmp_path).scheduler, CalibratedScheduler) == (
            saved is calibration
        )
    assert CalibratedScheduler.from_pretrained(tmp_path).step_counts == [2, 3]
    with pytest.raises(ValueError, match="another noise schedule"):
        CalibratedScheduler.from_config(calibration.config, prediction_type="sample").set_timesteps(2)
