import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import flags, launch_two, python, read_pngs

import ddim_ext
from ddim_ext.cli import main
from ddim_ext.core.noise import generators_for
from ddim_ext.io.images import open_images

OPTIONS = {"num_images": 5, "num_inference_steps": 3, "precision": "fp32", "eta": 0.5}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def finished(checkpoint, tmp_path_factory):
    return ddim_ext.sample(checkpoint, **OPTIONS, batch_size=2, output_dir=tmp_path_factory.mktemp("run")).output_dir


def test_the_folder_holds_exactly_the_samples(finished):
    names = sorted(path.name for path in finished.glob("[!.]*"))
    assert names == [*(f"00000{index}.png" for index in range(5)), "contact_sheet.svg", "settings.json"]
    assert (open_images(finished).batch(range(5), (3, 8, 8)).permute(0, 2, 3, 1).numpy() == read_pngs(finished)).all()
    assert len(open_images(finished)) == 5


def test_images_depend_on_the_seed_and_index_alone(checkpoint, finished, tmp_path):
    ddim_ext.sample(checkpoint, **OPTIONS, batch_size=5, output_dir=tmp_path / "batched")
    assert abs(read_pngs(tmp_path / "batched") - read_pngs(finished)).max() <= 1
    ddim_ext.sample(checkpoint, **OPTIONS, seed=1, output_dir=tmp_path / "other")
    assert abs(read_pngs(tmp_path / "other")[:, None] - read_pngs(finished)).mean((2, 3, 4)).min() > 20


def test_no_two_images_of_a_run_share_a_noise():
    assert len({each.initial_seed() % 2**32 for each in generators_for(0, range(0, 10**6, 10))}) == 10**5


def test_a_rerun_completes_a_stopped_job(checkpoint, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for name in ("000001.png", "000004.png", "contact_sheet.svg"):
        (folder / name).unlink()
    (folder / ".000001.png.7.partial").write_bytes(b"half")
    assert ddim_ext.sample(checkpoint, **OPTIONS, output_dir=folder).num_new == 2
    assert contents(folder).keys() == contents(finished).keys()
    assert abs(read_pngs(folder) - read_pngs(finished)).max() <= 1


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"eta": 0.6}, {"num_inference_steps": 4}, {"precision": "bf16"}, {"num_images": 4}]
)
def test_a_run_with_other_settings_is_left_alone(checkpoint, finished, tmp_path, change):
    folder = shutil.copytree(finished, tmp_path / "run")
    with pytest.raises(ValueError, match="holds a run"):
        ddim_ext.sample(checkpoint, **OPTIONS | change, output_dir=folder)
    assert contents(folder) == contents(finished)


def test_other_files_and_other_jobs_are_left_alone(checkpoint, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another job"):
        ddim_ext.sample(checkpoint, **OPTIONS, output_dir=tmp_path)
    (tmp_path / "000000.png").write_text("mine")
    with pytest.raises(ValueError, match="not from this job"):
        ddim_ext.sample(checkpoint, **OPTIONS, output_dir=tmp_path)
    assert (tmp_path / "000000.png").read_text() == "mine"


def test_two_processes_share_the_work(checkpoint, finished, tmp_path):
    run = launch_two("-m", "ddim_ext", "sample", checkpoint, *flags(**OPTIONS, output_dir=tmp_path))
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("5 images") == 1
    assert abs(read_pngs(tmp_path) - read_pngs(finished)).max() <= 1


def test_the_command_takes_hyphens_and_prints_json(conditional_checkpoint, tmp_path, capsys):
    arguments = ["--num-images", "2", "--num_inference_steps", "3", "--scheduler", "heun", "--json"]
    main(["sample", conditional_checkpoint, *arguments, "--output-dir", str(tmp_path)])
    assert json.loads(capsys.readouterr().out)["calls_per_image"] == 5


def test_help_does_not_import_torch():
    run = python("-X", "importtime", "-m", "ddim_ext", "--help")
    assert "sample" in run.stdout and "torch" not in run.stderr


def error_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code.startswith("ddim-ext: error: ") and "\n" not in stop.value.code
    return stop.value.code


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"num_inference_steps": 1001}, "from 1 to 1000;"),
        ({"num_images": 0}, "num_images"),
        ({"num_images": 10**7}, "num_images"),
        ({"eta": 1.5}, "eta"),
        ({"eta": 0.5, "scheduler": "ode"}, "no option eta"),
        ({"scheduler": "fastest"}, "unknown scheduler"),
        ({"scheduler": "UniPCMultistepScheduler:order=2"}, "no option order"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "beta schedule"),
        ({"scheduler": "RePaintScheduler"}, "cannot sample"),
        ({"device": "abacus"}, "device"),
        ({"class_label": 1}, "not class-conditional"),
    ],
)
def test_a_bad_option_gets_one_line_and_no_folder(checkpoint, tmp_path, options, cause):
    assert cause in error_of("sample", checkpoint, *flags(**options, output_dir=tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_bad_model_or_folder_gets_one_line(checkpoint, tmp_path):
    assert "nor a cached model" in error_of("sample", "nobody/nothing")
    assert "neither a folder nor" in error_of("sample", tmp_path / "missing")
    assert "not a diffusers checkpoint" in error_of("sample", tmp_path)
    (tmp_path / "file").touch()
    assert "cannot write" in error_of("sample", checkpoint, "--output_dir", tmp_path / "file" / "out")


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
