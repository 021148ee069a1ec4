"""Each job's time at two sizes, the share of it spent inside networks, and its peak memory.

python benchmarks/jobs.py MODEL DATA --inception_weights FILE
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

JOBS = ("sample", "invert", "interpolate", "likelihood", "evaluate", "sweep")


def arguments(job: str, model: str, data: str, count: int, calls: int, folder: Path, weights: Path | None) -> list:
    steps, images, out = ["--num_inference_steps", calls], ["--num_images", count], ["--output_dir", folder / job]
    features = ["--reference", folder / "reference.npz", *(["--inception_weights", weights] if weights else [])]
    return {
        "sample": [model, *images, *steps, *out],
        "invert": [model, "--dataset_name", data, *images, *steps, *out],
        "interpolate": [model, 0, 1, "--num_frames", count, *steps, *out],
        "likelihood": [model, "--dataset_name", data, *images, "--num_timesteps", calls],
        "evaluate": [data, *features, *images],
        "sweep": [model, "--schedulers", "ode", "--num_converged", 1, *images, *steps, *out],
    }[job]


def run_one(command: list[str]) -> None:
    """Runs in a process of its own, so that start-up and peak memory are the job's."""
    from ddim_ext import cli
    from ddim_ext.jobs.evaluation.features import Extractor
    from ddim_ext.runtime import Network

    inside = []

    def timed(call):
        def run(*inputs):
            started = time.perf_counter()
            result = call(*inputs)
            inside.append(time.perf_counter() - started)
            return result

        return run

    Network.__call__, Extractor.__call__ = timed(Network.__call__), timed(Extractor.__call__)
    started = time.perf_counter()
    cli.main(command)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"job, s": seconds, "networks, s": sum(inside), "peak MB": peak // 1024}))


def main(
    model: tyro.conf.Positional[str],
    data: tyro.conf.Positional[str],
    jobs: tuple[str, ...] = JOBS,
    sizes: tuple[int, ...] = (16, 160),
    calls: int = 5,
    inception_weights: Path | None = None,
) -> None:
    import numpy as np

    from ddim_ext.jobs.reports import markdown_table

    rows = []
    for job in jobs:
        for count in sizes:
            with tempfile.TemporaryDirectory() as folder:
                np.savez(Path(folder, "reference.npz"), mu=np.zeros(2048), sigma=np.eye(2048))
                command = map(str, arguments(job, model, data, count, calls, Path(folder), inception_weights))
                started = time.perf_counter()
                output = subprocess.check_output([sys.executable, __file__, "--one", job, *command], text=True)
                whole = {"job": job, "images": count, "command, s": time.perf_counter() - started}
                rows.append(whole | json.loads(output.splitlines()[-1]))
    print(markdown_table(rows))


if __name__ == "__main__":
    run_one(sys.argv[2:]) if sys.argv[1:2] == ["--one"] else tyro.cli(main, use_underscores=True)
