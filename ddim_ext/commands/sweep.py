"""`ddim-ext sweep`: samplers crossed with step counts, on the same noises."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ddim_ext.evaluation.cells import PICTURES, measure_cell
from ddim_ext.evaluation.scoring import Scorer, require_enough
from ddim_ext.io import pixels, reports
from ddim_ext.io.runs import run_folder
from ddim_ext.io.shards import key_of
from ddim_ext.io.storage import cached_tensors, write_image, write_text
from ddim_ext.options import SweepOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.sampler import Sampler
from ddim_ext.specs import checkpoint_named


@dataclass
class SweepResult:
    output_dir: Path
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return f"{reports.markdown_table(self.rows)}\nThe tables, plot and pictures are in {self.output_dir}"


@job(SweepOptions)
def sweep(options: SweepOptions) -> SweepResult:
    """Measure calls, time and error for each sampler and step count, with FID and KID given a `reference`."""
    if not options.schedulers or not options.num_inference_steps:
        raise ValueError("a sweep needs at least one scheduler and one step count")
    processes = Processes(options.device)
    sampler = Sampler(options.model, options, processes.device)
    cells = []
    for spec in dict.fromkeys(options.schedulers):
        own = _with_own_weights(spec, sampler, options, processes)
        runner, wanted = own or sampler, sorted(set(options.num_inference_steps))
        scheduler = runner.scheduler_named(spec)
        if own and scheduler.distilled_steps:
            wanted = [scheduler.distilled_steps]
        # A calibration runs at those that it has. If it has none, it says what to run.
        for steps in [each for each in wanted if each in getattr(scheduler, "step_counts", wanted)] or wanted:
            runner.use(scheduler, steps)  # refuses a bad cell before any is run
            cells.append((spec, runner, scheduler, steps))
    scorer = None
    if options.reference is not None:
        require_enough("Each cell", options.num_images)
        scorer = Scorer(options.reference, options, processes)

    compared = min(options.num_images, options.num_converged)
    settings = {
        "job": "sweep",
        **sampler.model_settings(),
        "num_images": options.num_images,
        "num_converged": compared,
        **sampler.reference_settings(),
        "protocol": scorer and scorer.protocol,
    }
    with run_folder(options.output_dir, processes, settings, {"model": options.model}) as folder:
        (folder / "cells").mkdir(exist_ok=True)
        converged = sampler.converged_images(folder, processes, compared)
        rows, pictures = [], {"converged": pixels.quantize(converged[:PICTURES])}
        for spec, runner, scheduler, steps in processes.progress("sweep", cells, unit="cell"):
            runner.use(scheduler, steps)
            cell = runner.sampler_settings() | ({} if runner is sampler else runner.identity)
            path = folder / "cells" / f"{key_of(cell, 16)}.safetensors"
            measure = partial(measure_cell, runner, processes, scorer, converged, options.num_images)
            saved, figures = cached_tensors(path, processes, measure)
            rows.append({"scheduler": spec, "steps": steps, "calls": runner.calls, **figures})
            pictures[f"{spec}, {runner.calls} calls"] = saved["images"]
        if processes.is_main:
            _write_report(folder, rows, pictures)
    return SweepResult(folder, rows)


def _with_own_weights(spec: str, sampler: Sampler, options: SweepOptions, processes: Processes) -> Sampler | None:
    """A sampler of the model that `spec` names, such as a student, if that is not the sweep's own."""
    checkpoint = checkpoint_named(spec)
    if checkpoint is None or not checkpoint.has_weights:
        return None
    other = Sampler(spec, options, processes.device)
    if (other.pipe.image_shape, other.pipe.num_classes) != (sampler.pipe.image_shape, sampler.pipe.num_classes):
        raise ValueError(f"{spec} has another image shape or other classes than {options.model}")
    return None if other.identity == sampler.identity else other


def _write_report(folder: Path, rows: list[dict[str, Any]], pictures: dict[str, Tensor]) -> None:
    write_text(folder / "results.csv", reports.csv_table(rows))
    write_text(folder / "results.md", reports.markdown_table(rows))
    write_image(folder / "pictures.png", reports.labelled_rows(pictures))
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for row in rows:
        for key, title in (("error", "error to the converged image"), ("fid", "FID")):
            if key in row:
                panels.setdefault(title, {}).setdefault(row["scheduler"], []).append((row["calls"], row[key]))
    reports.write_plot(folder / "plot.png", "network calls", panels)
