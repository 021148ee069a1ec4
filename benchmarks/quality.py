"""Error against network calls, for the stock schedulers and ours on the same noises.

python benchmarks/quality.py google/ddpm-cifar10-32 --output_dir out/quality
"""

from pathlib import Path
from typing import Literal

import tyro

import ddim_ext
from ddim_ext.jobs.reports import markdown_table

STOCK = (
    "DDIMScheduler",
    *(
        f"{name}:solver_order={order}{grid}"
        for name in ("UniPCMultistepScheduler", "DEISMultistepScheduler", "DPMSolverMultistepScheduler")
        for order in (2, 3)
        for grid in ("", ",use_karras_sigmas=true")
    ),
)


def main(
    model: tyro.conf.Positional[str],
    ours: tuple[str, ...] = ("ode",),
    num_inference_steps: tuple[int, ...] = (5, 10, 20),
    num_images: int = 32,
    seed: int = 1,
    precision: Literal["auto", "fp32"] = "auto",
    output_dir: Path = Path("out/quality"),
) -> None:
    rows = ddim_ext.sweep(
        model,
        schedulers=(*ours, *STOCK),
        num_inference_steps=num_inference_steps,
        num_images=num_images,
        num_converged=num_images,
        seed=seed,
        precision=precision,
        output_dir=output_dir,
    ).rows
    summary = []
    for row in (row for row in rows if row["scheduler"] in ours):
        peers = [peer for peer in rows if peer["scheduler"] in STOCK and peer["calls"] == row["calls"]]
        best = min((peer for peer in peers if peer["error"] >= 0), key=lambda peer: peer["error"])  # not NaN
        figures = {key: row[key] for key in ("scheduler", "calls", "error", "sharpness")}
        against = {"best stock": best["scheduler"], "its error": best["error"], "ratio": row["error"] / best["error"]}
        summary.append(figures | against)
    print(markdown_table(summary))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
