"""`ddim-ext calibrate`: a fitted scheduler, its card and a comparison picture."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddim_ext.calibration.scheduler import CalibratedScheduler
from ddim_ext.io import cards, pixels, reports
from ddim_ext.io.runs import run_folder
from ddim_ext.io.storage import write_image, write_text
from ddim_ext.models.checkpoints import SCHEDULER_FILE
from ddim_ext.options import CalibrateOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler
from ddim_ext.specs import is_same_schedule

_PICTURES = 8


@dataclass
class CalibrateResult:
    output_dir: Path
    figures: list[dict[str, Any]]
    passes_per_call: int

    def __str__(self) -> str:
        passes = f"Each call is {self.passes_per_call} passes. " * (self.passes_per_call > 1)
        command = f"ddim-ext sample {shlex.quote(str(self.output_dir))}"
        return f"{reports.markdown_table(self.figures)}\n{passes}Sample with `{command}`"


@job(CalibrateOptions)
def write_calibration(options: CalibrateOptions) -> CalibrateResult:
    processes = Processes(options.device)
    if processes.count > 1:
        raise ValueError("calibration runs in one process; start it without `accelerate launch`")
    sampler = open_sampler(options.model, options, processes.device)
    pipe, base = sampler.pipe, sampler.checkpoint.weights_source
    pipe.register_to_config(_name_or_path=base.name)
    counts = sorted(set(options.num_inference_steps))
    recipe = {"max_network_calls": options.max_network_calls, "seed": options.seed}
    settings = {"job": "calibrate", **sampler.model_settings(), **recipe, "num_inference_steps": counts}
    with run_folder(options.output_dir, processes, settings, base.notes_for(Path(options.output_dir))) as folder:
        if not (folder / SCHEDULER_FILE).exists():
            pipe.set_progress_bar_config(disable=False)
            fitted = sampler.calibrate(counts, options.max_network_calls, folder / "parts")
            pipe.set_progress_bar_config(disable=True)
            write_text(folder / SCHEDULER_FILE, fitted.to_json_string())
        shutil.rmtree(folder / "parts", ignore_errors=True)
        scheduler = CalibratedScheduler.from_pretrained(folder)
        if not is_same_schedule(scheduler.config, sampler.model_config):
            raise ValueError(f"{folder} holds a calibration for another noise schedule; start a new folder")

        ode, accurate_steps = sampler.accurate_solver(max(40, 4 * counts[-1]))
        rows = {f"ODE, {accurate_steps} calls": (ode, accurate_steps)}
        for steps in counts:
            rows |= {f"calibrated, {steps} calls": (scheduler, steps), f"ODE, {steps} calls": (ode, steps)}
        shown = {name: sampler.variant(*row).gathered(processes, _PICTURES) for name, row in rows.items()}
        write_image(
            folder / cards.CARD_PICTURE, reports.labelled_rows({k: pixels.quantize(v) for k, v in shown.items()})
        )
        guidance = (
            {"guidance_scale": scheduler.config.guidance_scale} if scheduler.config.guidance_scale is not None else {}
        )
        if base.is_other_pipeline:
            conditions = (
                {"class_labels": sampler.labels([0])}
                if sampler.classes
                else {"prompt": options.prompt or "a photograph"}
            )
            usage = cards.stock_snippet(base, counts[0], conditions | guidance)
        else:
            usage = cards.usage_snippet(counts[0], sampler.classes, null_class=pipe.null_class, **guidance)
        passes = f" Each call is {sampler.passes_per_call} passes of the network." * (sampler.passes_per_call > 1)
        cards.write_card(
            folder,
            title=f"Sampler calibrated to {cards.public_name(base.name)}",
            base=base,
            dataset=None,
            usage=usage,
            recipe=recipe
            | {
                "guidance_scale": scheduler.config.guidance_scale,
                "prompt": options.prompt,
                "negative_prompt": options.negative_prompt,
            },
            classes=sampler.classes,
            is_text_to_image=base.is_other_pipeline and not sampler.classes,
            figures=scheduler.report,
            method=(
                "Error is the RMSE to an accurate solution of the ODE, averaged over noises that were not fitted. "
                "`ode_error` is that of the default `ProbabilityFlowScheduler` at the same calls. `stock_error` is "
                "that of the best stock scheduler, `stock`, and the columns that end in `2x` give it twice the calls."
            )
            + passes,
        )
    return CalibrateResult(folder, scheduler.report, sampler.passes_per_call)
