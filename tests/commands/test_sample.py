import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import flags, launch_two, read_pngs

import ddim_ext
from ddim_ext.data.sources import open_images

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
