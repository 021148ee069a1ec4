"""The default ODE solver beside the stock ones, on denoisers that are known exactly.

python benchmarks/exact_denoisers.py
"""

import sys
from pathlib import Path

import torch
from quality import STOCK

from ddim_ext import ProbabilityFlowScheduler
from ddim_ext.jobs.reports import markdown_table
from ddim_ext.schedulers.specs import named_scheduler

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import COSINE, SCALED_LINEAR, Mixture, generator, rmse, solve

CASES = {
    "linear, 3×32×32": ({"beta_schedule": "linear"}, {"shape": (3, 32, 32)}),
    "linear, 3×16×16, 32 tight modes": (
        {"beta_schedule": "linear"},
        {"shape": (3, 16, 16), "components": 32, "slope": 1.6},
    ),
    "scaled linear, 4×64×48": (SCALED_LINEAR, {"shape": (4, 64, 48), "variance": 0.7}),
    "cosine, 1×28×28": (COSINE, {"shape": (1, 28, 28), "mean": -0.4}),
}


def stock_error(model, spec, config, noise, steps, truth):
    try:
        return rmse(solve(model, named_scheduler(spec, config), noise, steps), truth)
    except (AssertionError, IndexError):  # stock repeats timesteps on a Karras grid over a cosine schedule
        return float("nan")


def main():
    rows = []
    for name, (schedule, data) in CASES.items():
        model, noise = Mixture(**data, **schedule), torch.randn(16, *data["shape"], generator=generator(1))
        truth = solve(model, ProbabilityFlowScheduler(**schedule, timestep_spacing="trailing"), noise, 500)
        for steps in (5, 10, 20):
            errors = {spec: stock_error(model, spec, schedule, noise, steps, truth) for spec in STOCK}
            ranked = sorted((error, spec) for spec, error in errors.items() if error >= 0)
            ours = rmse(solve(model, ProbabilityFlowScheduler(**schedule), noise, steps), truth)
            rank = 1 + sum(error < ours for error, _ in ranked)
            rows.append({"denoiser": name, "calls": steps, "ours": ours, "best stock": ranked[0][0], "our rank": rank})
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
