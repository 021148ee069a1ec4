import json
import shutil
from pathlib import Path

import pytest
import torch
import zoo
from diffusers import ScoreSdeVePipeline, ScoreSdeVeScheduler
from helpers import error_of, tiny_unet
from safetensors.torch import save_file

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline


@pytest.mark.parametrize("change", [{"layers_per_block": 2}, {"block_out_channels": [8, 32]}, {"add_attention": False}])
def test_weights_that_do_not_fit_the_config_are_refused(checkpoint, tmp_path, change):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "unet" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match="do not fit"):
        GeneralizedDDIMPipeline.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scheduler/scheduler_config.json", "{,}", "not valid JSON"),
        ("scheduler/scheduler_config.json", '{"_class_name": "IPNDMScheduler"}', "no beta schedule"),
        ("unet/config.json", '{"_class_name": "UNet2DConditionModel"}', "not a UNet2DModel"),
        ("unet/diffusion_pytorch_model.safetensors", "cut short", "diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line(checkpoint, tmp_path, name, content, cause):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / name).write_text(content)
    assert cause in error_of("sample", folder, "--output_dir", tmp_path / "out")


@pytest.mark.parametrize("name", ["unet/config.json", "scheduler/scheduler_config.json"])
def test_no_edit_to_a_config_gives_a_traceback(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    ddim_ext.GeneralizedDDIMPipeline.from_pretrained(folder).save_pretrained(folder)
    saved = json.loads((folder / name).read_text())
    edits = [{key: value} for key in saved for value in (None, "x", -1, [None], 2.5)]
    edits += [
        {"prediction_type": "score"},
        {"sample_size": 20_000},
        {"_ddim_ext": {"format_version": 1, "stand_in": ""}},
    ]
    tracebacks = []
    for edit in edits:
        (folder / name).write_text(json.dumps(saved | edit))
        try:
            images = ddim_ext.GeneralizedDDIMPipeline.from_pretrained(folder)(num_inference_steps=1).images
        except ValueError:
            continue
        except Exception as error:
            tracebacks.append((edit, error))
        else:
            assert images[0].size == (8, 8), edit
    assert not tracebacks


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_checkpoint_runs_as_code(checkpoint, tmp_path):
    folder, sign = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "ran"
    for name in ("pipeline.py", "unet/custom.py"):
        (folder / name).write_text(f"open({str(sign)!r}, 'w')")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": ["pipeline", "X"], "unet": ["custom", "X"]}))
    ddim_ext.sample(folder, 1, tmp_path / "out", num_inference_steps=1)

    (folder / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    torch.save({"conv_in.weight": Payload(sign)}, folder / "unet" / "diffusion_pytorch_model.bin")
    assert "diffusion_pytorch_model.bin" in error_of("sample", folder, "--output_dir", tmp_path / "out")
    (folder / "unet" / "config.json").write_text('{"_class_name": "UNet2DModel", "quantization_config": {"a": 1}}')
    assert "quantized" in error_of("sample", folder, "--output_dir", tmp_path / "out")
    assert not sign.exists()


def test_a_null_in_a_schedule_is_an_error(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint, tmp_path / "model") / "scheduler" / "scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"beta_end": None}))
    assert "beta_end is null" in error_of("sample", tmp_path / "model")


def test_a_converted_ncsnpp_file_loads(tmp_path):
    unet = tiny_unet(time_embedding_type="fourier")
    ScoreSdeVePipeline(unet, ScoreSdeVeScheduler()).save_pretrained(tmp_path)
    tensors = unet.state_dict() | {"time_proj.W": unet.time_proj.weight.clone()}
    save_file(tensors, tmp_path / "unet" / "diffusion_pytorch_model.safetensors")
    assert GeneralizedDDIMPipeline.from_pretrained(tmp_path).unet.time_proj.weight.equal(unet.time_proj.weight)


def test_another_kind_of_pipeline_is_called_by_its_name():
    assert "is a DiTPipeline" in error_of("interpolate", zoo.FOLDER / "dit", 1, 2)
