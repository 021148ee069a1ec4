"""`ddim-ext sweep`: samplers crossed with step counts, on the same noises."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddim_ext.evaluation.cells import PICTURES, differences, measure_cell
from ddim_ext.evaluation.scoring import Scorer, require_enough
from ddim_ext.io import pixels, reports
from ddim_ext.io.runs import run_folder
from ddim_ext.io.shards import key_of
from ddim_ext.io.storage import Stored, cached_tensors, write_image, write_text
from ddim_ext.options import SweepOptions, job
from ddim_ext.runtime.fallback import first_line
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.base import Sampler
from ddim_ext.samplers.opening import open_sampler
from ddim_ext.schedulers.config import is_a_students
from ddim_ext.schedulers.stock import spec_of
from ddim_ext.specs import checkpoint_named, saved_scheduler

logger = logging.getLogger(__name__)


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
    sampler = open_sampler(options.model, options, processes.device)
    stock = [spec_of(*each) for each in saved_scheduler(sampler.model_config).family.stock_schedulers()]
    specs = dict.fromkeys(each for spec in options.schedulers for each in (stock if spec == "stock" else [spec]))
    cells: list[_Cell] = []
    for spec in specs:
        with _skipping_if(spec not in options.schedulers, spec):
            cells += _cells_of(spec, sampler, options, processes)
    baselines = [
        cell
        for cell in cells
        if cell.spec == (options.baseline or cells[0].spec) and options.baseline_steps in (None, cell.steps)
    ]
    if not baselines:
        raise ValueError(f"the baseline must be one of the schedulers, at one of its step counts: {', '.join(specs)}")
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
        measured: dict[_Cell, Stored] = {}
        for cell in processes.progress("sweep", cells, unit="cell"):
            runner = cell.sampler
            runner.use(cell.scheduler, cell.steps)
            key = key_of(runner.sampler_settings() | ({} if runner is sampler else runner.identity), 16)
            measure = partial(measure_cell, runner, processes, scorer, converged, options.num_images)
            with _skipping_if(
                cell.spec not in options.schedulers and cell not in baselines, f"{cell.spec} at {cell.steps} steps"
            ):
                measured[cell] = cached_tensors(folder / "cells" / f"{key}.safetensors", processes, measure)
        rows = [_row(cell, measured, baselines, options.num_images) for cell in measured]
        pictures = {"converged": pixels.quantize(converged[:PICTURES])}
        pictures |= {f"{cell.spec}, {cell.calls} calls": tensors["images"] for cell, (tensors, _) in measured.items()}
        if processes.is_main:
            _write_report(folder, rows, pictures)
    return SweepResult(folder, rows)


@dataclass(eq=False)
class _Cell:
    spec: str
    sampler: Sampler
    scheduler: Any
    steps: int
    calls: int


@contextmanager
def _skipping_if(is_optional: bool, name: str) -> Iterator[None]:
    """Some of the configurations that `stock` stands for do not run on some models."""
    try:
        yield
    except (AssertionError, IndexError, ValueError, torch.linalg.LinAlgError) as error:
        if not is_optional:
            raise
        logger.warning("Leaving out %s: %s", name, first_line(error))


def _cells_of(spec: str, sampler: Sampler, options: SweepOptions, processes: Processes) -> Iterator[_Cell]:
    own = _with_own_weights(spec, sampler, options, processes)
    runner, wanted = own or sampler, sorted(set(options.num_inference_steps))
    scheduler = runner.scheduler_named(spec)
    if own and scheduler.distilled_steps:
        wanted = [scheduler.distilled_steps]
    # A calibration runs at those that it has. If it has none, it says what to run.
    for steps in [each for each in wanted if each in getattr(scheduler, "step_counts", wanted)] or wanted:
        runner.use(scheduler, steps)  # refuses a bad cell before any is run
        yield _Cell(spec, runner, scheduler, steps, runner.calls)


def _row(cell: _Cell, measured: dict[_Cell, Stored], baselines: list[_Cell], count: int) -> dict[str, Any]:
    baseline, passes = min(baselines, key=lambda each: abs(each.steps - cell.steps)), cell.sampler.passes_per_call
    row = {"scheduler": cell.spec, "steps": cell.steps, "calls": cell.calls} | (
        {"passes": passes * cell.calls} if passes > 1 else {}
    )
    compared = {"baseline": f"{baseline.spec}, {baseline.calls} calls"} | differences(
        measured[cell], measured[baseline], count
    )
    return row | measured[cell][1] | compared


def _with_own_weights(spec: str, sampler: Sampler, options: SweepOptions, processes: Processes) -> Sampler | None:
    """A sampler of the model that `spec` names, such as a student, if that is not the sweep's own."""
    checkpoint = checkpoint_named(spec)
    if checkpoint is None or not checkpoint.has_weights:
        return None
    # A student has no null class, so it runs without guidance.
    is_student = is_a_students(checkpoint.scheduler_config())
    other = open_sampler(
        spec, replace(options, guidance_scale=None, null_class=None) if is_student else options, processes.device
    )
    if (other.image_shape, len(other.classes or ())) != (sampler.image_shape, len(sampler.classes or ())):
        raise ValueError(f"{spec} has another image shape or other classes than {options.model}")
    return None if other.identity == sampler.identity else other


def _write_report(folder: Path, rows: list[dict[str, Any]], pictures: dict[str, Tensor]) -> None:
    write_text(folder / "results.csv", reports.csv_table(rows))
    write_text(folder / "results.md", reports.markdown_table(rows))
    write_text(folder / "results.tex", reports.latex_table(rows))
    write_image(folder / "pictures.png", reports.labelled_rows(pictures))
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for row in rows:
        for key, title in (("error", "error to the converged image"), ("fid", "FID")):
            if key in row:
                panels.setdefault(title, {}).setdefault(row["scheduler"], []).append((row["calls"], row[key]))
    reports.write_plot(folder / "plot.png", "network calls", panels)
