"""A student's error on the noises of a sweep of its teacher, to set beside that sweep's table.

python benchmarks/student_error.py STUDENT out/quality/sweep
"""

from pathlib import Path

import tyro

from ddim_ext.core.metrics import pixel_error, sharpness
from ddim_ext.io.storage import read_tensors
from ddim_ext.models.checkpoints import SETTINGS_FILE, read_json
from ddim_ext.options import RuntimeOptions
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler


def main(student: str, sweep_dir: Path, /) -> None:
    converged, processes = read_tensors(sweep_dir / "converged.safetensors")[0]["images"], Processes(None)
    seed = read_json(sweep_dir / SETTINGS_FILE)["settings"]["seed"]
    sampler = open_sampler(student, RuntimeOptions(seed=seed), processes.device)
    images = sampler.gathered(processes, len(converged))
    error = 2 * pixel_error(images, converged)  # on [−1, 1]
    print(f"{sampler.calls} calls: error {error:.4f}, sharpness {sharpness(images, converged)[0]:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
