"""Error against network calls, for the stock schedulers and ours on the same noises. It draws the README's pictures.

python benchmarks/quality.py google/ddpm-cifar10-32 --output_dir out/quality
"""

from pathlib import Path
from typing import Literal

import tyro

import ddim_ext
from ddim_ext.commands.calibrate import write_calibration
from ddim_ext.io import pixels, reports
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.options import RuntimeOptions
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler
from ddim_ext.schedulers.stock import strong_stock_schedulers
from ddim_ext.specs import saved_scheduler

_PICTURES, _PICTURED_CALLS = 8, 5


def best_of(rows: list[dict], schedulers: tuple[str, ...]) -> dict[int, dict]:
    """The row with the least error at each call count. A sampler that diverged has a NaN error."""
    usable = [row for row in rows if row["scheduler"] in schedulers and row["error"] >= 0]
    return {row["calls"]: row for row in sorted(usable, key=lambda row: -row["error"])}


def draw_samples(model: str, options: RuntimeOptions, samplers: dict[str, str], folder: Path) -> None:
    processes = Processes(None)
    sampler, rows = open_sampler(model, options, processes.device), {}
    for label, spec in samplers.items():
        sampler.use(sampler.scheduler_named(spec), _PICTURED_CALLS)
        rows[f"{_PICTURED_CALLS} calls: {label}"] = sampler.gathered(processes, _PICTURES)
    rows["100 calls: converged"] = sampler.converged_images(folder / "sweep", processes, _PICTURES)[:_PICTURES]
    reports.labelled_rows({label: pixels.quantize(row) for label, row in rows.items()}).save(folder / "samples.png")


def main(
    model: tyro.conf.Positional[str],
    calibrated_steps: tuple[int, ...] = (4, 5, 10),
    num_inference_steps: tuple[int, ...] = (4, 5, 10, 20),
    num_images: int = 32,
    seed: int = 1,
    precision: Literal["auto", "fp32"] = "auto",
    output_dir: Path = Path("out/quality"),
) -> None:
    folders = {steps: str(output_dir.resolve() / f"calibrated-{steps}") for steps in calibrated_steps}
    for steps, folder in folders.items():
        write_calibration(model, (steps,), output_dir=Path(folder), precision=precision)
    sizes = {"num_inference_steps": num_inference_steps, "num_images": num_images, "num_converged": num_images}
    stock_specs = tuple(strong_stock_schedulers(saved_scheduler(Checkpoint(model).scheduler_config())))
    schedulers = (*folders.values(), "ode", *stock_specs)
    rows = ddim_ext.sweep(
        model, schedulers, **sizes, seed=seed, precision=precision, output_dir=output_dir / "sweep"
    ).rows

    stock = best_of(rows, stock_specs)
    curves = {
        "ddim-ext, calibrated": best_of(rows, tuple(folders.values())),
        "ddim-ext, default ODE solver": best_of(rows, ("ode",)),
        f"the best of {len(stock_specs)} stock configurations": stock,
        "stock DDIM": best_of(rows, stock_specs[:1]),
    }
    points = {name: [(calls, row["error"]) for calls, row in curve.items()] for name, curve in curves.items() if curve}
    reports.write_plot(output_dir / "quality.png", "network calls", {"error to the converged image": points})
    if _PICTURED_CALLS in folders:
        shown = {"stock DDIM": stock_specs[0], "the best stock scheduler": stock[_PICTURED_CALLS]["scheduler"]}
        shown |= {"ddim-ext, default ODE solver": "ode", "ddim-ext, calibrated": folders[_PICTURED_CALLS]}
        draw_samples(model, RuntimeOptions(seed=seed, precision=precision), shown, output_dir)

    summary = [
        {"sampler": row["scheduler"] if curve is stock else name, "calls": calls}
        | {"error": row["error"], "sharpness": row["sharpness"]}
        | {f"over best stock at {at}": row["error"] / stock[at]["error"] for at in sorted(stock)}
        for name, curve in list(curves.items())[:3]
        for calls, row in sorted(curve.items())
    ]
    print(reports.markdown_table(summary))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
