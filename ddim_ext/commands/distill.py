"""`accelerate launch distill.py`: a student that samples in a few steps, and loads in plain diffusers."""

from ddim_ext.options import DistillOptions, job
from ddim_ext.training.distillation import Distillation
from ddim_ext.training.results import TrainingResult


@job(DistillOptions)
def distill(options: DistillOptions) -> TrainingResult:
    """Distill, or resume. `output_dir` ends as the last student, and `stages/` keeps every one."""
    return Distillation(options).run()
