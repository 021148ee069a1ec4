"""`ddim-ext doctor`: each fast path against plain float32, on this machine."""

from dataclasses import dataclass
from typing import Any

from ddim_ext.evaluation.checkup import check_paths, describe_machine
from ddim_ext.io.reports import markdown_table
from ddim_ext.options import DoctorOptions, job
from ddim_ext.runtime.devices import pick_device


@dataclass
class DoctorResult:
    machine: dict[str, str]
    paths: list[dict[str, Any]]

    def __str__(self) -> str:
        machine = ", ".join(f"{name} {value}" for name, value in self.machine.items())
        method = "Error is relative to the plain float32 result, and speed-up is over plain diffusers on this device."
        return f"{machine}\n\n{markdown_table(self.paths)}\n{method}"


@job(DoctorOptions)
def doctor(options: DoctorOptions) -> DoctorResult:
    """Check each fast path's agreement and speed, and report them in a form to paste into a bug report."""
    device = pick_device(options.device)
    return DoctorResult(describe_machine(device), list(check_paths(device)))
