"""What a faster precision adds to a sampler's error, on noises that nothing was tuned on.

python benchmarks/precision.py google/ddpm-cifar10-32 benchmarks/zoo/edm
"""

from pathlib import Path

import torch
import tyro

from ddim_ext.core.metrics import image_errors, mean_with_error
from ddim_ext.io.reports import markdown_table
from ddim_ext.options import SamplerOptions
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler

SEED = 2028


def main(models: tyro.conf.Positional[tuple[str, ...]], precision: str = "int8", num_images: int = 96) -> None:
    """A calibration runs at its own step counts, and a model with the default solver at 5 and 10."""
    processes, rows = Processes("cpu"), []
    for model in models:
        sampler = open_sampler(model, SamplerOptions(seed=SEED, precision="fp32"), torch.device("cpu"))
        scheduler = sampler.pipe.scheduler
        converged = sampler.variant(*sampler.accurate_solver(40)).gathered(processes, num_images)
        for steps in getattr(scheduler, "step_counts", (5, 10)):
            exact, rounded = (
                2 * image_errors(sampler.variant(scheduler, steps, each).gathered(processes, num_images), converged)
                for each in ("fp32", precision)
            )
            added, spread = mean_with_error(rounded - exact)
            rows.append(
                {"model": Path(model).name, "calls": steps, "float32 error": exact.mean().item()}
                | {"added": added, "added_standard_error": spread}
            )
    print(markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
