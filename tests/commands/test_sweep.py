import csv

import pytest
from helpers import fail_after
from safetensors.torch import load_file

import ddim_ext
from ddim_ext.runtime.network import Network


def test_sweep_reports_each_cell_and_resumes(checkpoint, image_folder, dinov2, tmp_path, monkeypatch):
    schedulers = ("heun", "sigma_hat", "UniPCMultistepScheduler:solver_order=3,use_karras_sigmas=true")
    common = {"num_images": 3, "reference": image_folder, "precision": "fp32", **dinov2}
    options = {"schedulers": schedulers, "num_inference_steps": (2, 4), "output_dir": tmp_path, **common}
    fail_after(monkeypatch, 100 + 20 + 3 + 7 + 1)
    with pytest.raises(KeyboardInterrupt):
        ddim_ext.sweep(checkpoint, **options)
    made = fail_after(monkeypatch, None)
    rows = ddim_ext.sweep(checkpoint, **options).rows
    assert len(made) == 2 + 4 + 2 + 4
    assert [row["calls"] for row in rows] == [3, 7, 2, 4, 2, 4]
    common.pop("reference")
    alone = ddim_ext.evaluate(checkpoint, image_folder, scheduler="sigma_hat", num_inference_steps=4, **common)
    assert rows[3]["fid"] == pytest.approx(alone.fid)
    with (tmp_path / "results.csv").open() as table:
        assert [(row["scheduler"], float(row["error"])) for row in csv.DictReader(table)] == [
            (row["scheduler"], row["error"]) for row in rows
        ]
    assert all((tmp_path / name).stat().st_size for name in ("results.md", "plot.png", "pictures.png"))
    assert (
        ddim_ext.sweep(checkpoint, **options | {"schedulers": ("ode",), "num_inference_steps": (100,)}).rows[0]["error"]
        == 0
    )


@pytest.mark.parametrize("job", ["sweep", "distill"])
def test_a_reference_that_does_not_converge_stops_the_job(job, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(Network, "__call__", lambda _, sample, *rest, **conditions: (50 * sample).sin())
    options = (
        {"num_images": 4} if job == "sweep" else {"method": "trajectory", "steps_per_stage": 1, "num_eval_images": 4}
    )
    with pytest.raises(ValueError, match="does not converge"):
        getattr(ddim_ext, job)(checkpoint, **options, output_dir=tmp_path)
    assert not list(tmp_path.glob("results.*")) and not (tmp_path / "unet").exists()


def test_each_figure_has_an_error_and_each_row_a_paired_difference(checkpoint, image_folder, dinov2, tmp_path):
    options = {"reference": image_folder, "batch_size": 4, "output_dir": tmp_path, **dinov2}
    rows = ddim_ext.sweep(checkpoint, ("ddim", "euler"), (4, 5), 12, baseline="euler", baseline_steps=5, **options).rows
    assert {row["baseline"] for row in rows} == {"euler, 5 calls"}
    for name in ("error", "fid", "kid"):
        assert all(row[f"{name}_difference"] == pytest.approx(row[name] - rows[-1][name]) for row in rows)
        assert rows[-1][f"{name}_difference_standard_error"] == 0 < rows[-2][f"{name}_difference_standard_error"]
    assert all(value > 0 for key, value in rows[0].items() if key.endswith("standard_error"))
    errors = [load_file(path)["errors"] for path in (tmp_path / "cells").iterdir()]
    own, base = (next(each for each in errors if each.mean().item() == row["error"]) for row in (rows[0], rows[-1]))
    assert rows[0]["error_difference_standard_error"] == pytest.approx((own - base).std().item() / 12**0.5)
    assert (
        (tmp_path / "results.tex").read_text().count(r"$\pm$") == (tmp_path / "results.md").read_text().count("±") == 32
    )
