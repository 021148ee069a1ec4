import csv

import pytest
from helpers import fail_after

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
