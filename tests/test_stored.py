"""What a released version saved still opens. `stored/N` holds files as they were written at format version N."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_pngs, solve
from mixtures import Mixture
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ddim_ext
from ddim_ext import CalibratedScheduler, GeneralizedDDIMPipeline, ProbabilityFlowScheduler
from ddim_ext.evaluation import scoring
from ddim_ext.io.shards import Shards
from ddim_ext.training.loop import Trainer

STORED = ROOT / "tests" / "stored"
EXACT = {"precision": "fp32", "device": "cpu"}
TRAINING = {"train_batch_size": 2, "checkpointing_steps": 2, "mixed_precision": "no", "device": "cpu"}
TRAINING |= {"learning_rate": 1e-3}
TRAJECTORY = {"method": "trajectory", "target_steps": 2, "steps_per_stage": 2, "num_eval_images": 1, "num_paths": 2}
FLOW_VIDEO = {"shape": (2, 3, 6, 8), "prediction_type": "flow_prediction"}
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def invert(folder):
    options = {"num_inference_steps": 2, "scheduler": "ode", "batch_size": 2}
    return ddim_ext.invert("model", "images", **options, **EXACT, output_dir=folder)


JOBS = {
    "model": lambda: GeneralizedDDIMPipeline.from_pretrained("model"),
    "ode": lambda: ProbabilityFlowScheduler.from_pretrained("ode"),
    "calibration": lambda: CalibratedScheduler.from_pretrained("calibration"),
    "sample": lambda: ddim_ext.sample("model", 2, "sample", num_inference_steps=2, **EXACT),
    "inverted": lambda: invert("inverted"),
    "inverting": lambda: invert("inverting"),
    "sweep": lambda: ddim_ext.sweep("model", ("ode",), (2,), 2, 2, output_dir="sweep", **EXACT),
    "trained": lambda: ddim_ext.train("images", 4, "model", **TRAINING, output_dir="trained"),
    "training": lambda: ddim_ext.train("images", 4, "model", **TRAINING, output_dir="training"),
    "distilling": lambda: ddim_ext.distill("model", **TRAJECTORY, **TRAINING, output_dir="distilling"),
    "statistics": lambda: ddim_ext.evaluate(
        "images", "images", features="dinov2", feature_model="dinov2", device="cpu"
    ),
}


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "stored"))
    monkeypatch.setattr(scoring, "cached_assets_path", lambda *_: Path("statistics"))
    return load_file("expected.safetensors")


def test_scheduler_configs():
    config = JOBS["model"]().scheduler.config
    assert (config._class_name, config.eta, config.timestep_spacing) == ("GeneralizedDDIMScheduler", 0.3, "quadratic")
    assert (JOBS["ode"]().config.solver, JOBS["ode"]().config.beta_end) == ("heun", 0.005)


@pytest.mark.parametrize(("version", "kind"), [("1", {}), ("2", {}), ("3", FLOW_VIDEO)])
def test_calibrations(version, kind, tmp_path):
    expected, model = load_file(STORED / version / "expected.safetensors"), Mixture(components=6, variance=0.5, **kind)
    CalibratedScheduler.from_pretrained(STORED / version / "calibration").save_pretrained(tmp_path / "again")
    for folder in (STORED / version / "calibration", tmp_path / "again"):
        found = solve(model, CalibratedScheduler.from_pretrained(folder), expected["noise"], 3)
        torch.testing.assert_close(found, expected["calibration"], atol=1e-3, rtol=0)


def test_a_half_finished_sample(expected):
    assert JOBS["sample"]().num_new == 1
    assert abs(read_pngs("sample") - expected["sample"].numpy()).max() <= 1


def test_latents_whole_and_in_parts():
    first = load_file("inverting/parts/0.safetensors")["latents"].clone()
    whole, resumed = (load_file(JOBS[name]().latents_file)["latents"] for name in ("inverted", "inverting"))
    torch.testing.assert_close(resumed, whole, atol=1e-4, rtol=0)
    assert resumed[:2].equal(first)


def test_a_sweeps_cells():
    (cell,) = Path("sweep/cells").iterdir()
    with safe_open(cell, "pt") as file:
        assert json.loads(file.metadata()["notes"]).items() <= JOBS["sweep"]().rows[0].items()


def test_a_training_checkpoint_and_a_report(monkeypatch):
    updates, update = [], Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda *arguments: updates.append(1) or update(*arguments))
    assert JOBS["training"]().figures == [pytest.approx(JOBS["trained"]().figures[0], rel=1e-4)]
    torch.testing.assert_close(load_file(f"training/{WEIGHTS}"), load_file(f"trained/{WEIGHTS}"), atol=1e-4, rtol=0)
    assert len(updates) == 2


def test_a_teachers_paths(expected, monkeypatch):
    monkeypatch.setattr(Shards, "write", None)  # none is solved again
    JOBS["distilling"]()
    found = load_file(f"distilling/{WEIGHTS}")["conv_out.weight"]
    torch.testing.assert_close(found, expected["student"], atol=1e-4, rtol=0)


def test_reference_statistics():
    assert JOBS["statistics"]().fid < 1e-5
    assert len(list(Path("statistics").iterdir())) == 1


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"{name}/**/scheduler_config.json" for name in ("model", "ode", "calibration")),
        *("sample/settings.json", "trained/report.json", "training/checkpoint.pt"),
        *("inverted/latents.safetensors", "inverting/parts/*", "statistics/*"),
        *("sweep/converged.safetensors", "sweep/cells/*", "distilling/paths/*"),
    ],
)
def test_a_newer_version_is_refused(pattern):
    (path,) = Path().glob(pattern)
    if path.suffix == ".json":
        path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    elif path.suffix == ".pt":
        torch.save(torch.load(path) | {"format_version": 99}, path)
    else:
        save_file({name: each.clone() for name, each in load_file(path).items()}, path, {"format_version": "99"})
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"format version 99.*upgrade ddim-ext"):
        JOBS[path.parts[0]]()
    assert path.read_bytes() == before
