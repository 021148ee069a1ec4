import json

import pytest
from helpers import error_of, flags, python

from ddim_ext.cli import main


def test_the_command_takes_hyphens_and_prints_json(conditional_checkpoint, tmp_path, capsys):
    arguments = ["--num-images", "2", "--num_inference_steps", "3", "--scheduler", "heun", "--json"]
    main(["sample", conditional_checkpoint, *arguments, "--output-dir", str(tmp_path)])
    assert json.loads(capsys.readouterr().out)["calls_per_image"] == 5


def test_a_command_prints_nothing_after_its_progress(checkpoint, tmp_path):
    run = python("-m", "ddim_ext", "sample", checkpoint, *flags(num_images=1, output_dir=tmp_path))
    assert run.returncode == 0 and run.stderr.splitlines()[-1].startswith("sampling: 100%")


def test_help_does_not_import_torch():
    run = python("-X", "importtime", "-m", "ddim_ext", "--help")
    assert "sample" in run.stdout and "torch" not in run.stderr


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
