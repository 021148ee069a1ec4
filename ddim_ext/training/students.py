"""A student's network and noise schedule, chosen so that stock DDIM samples it exactly."""

import math
from dataclasses import replace
from typing import Any

from diffusers import UNet2DModel

from ddim_ext.models.classes import Classes
from ddim_ext.options import DistillOptions
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler

_DEFAULT_START_STEPS = 64
# An error in ε is σ̄ times as large in x̂₀, so an ε student starts no higher than this.
_HIGHEST_EPSILON_SIGMA_BAR = 35


def plan_students(teacher: GeneralizedDDIMScheduler, options: DistillOptions) -> list[GeneralizedDDIMScheduler]:
    """Each stage's scheduler.

    Stock DDIM is right only where the step count divides T, so students keep a whole multiple of
    the teacher's first timesteps. Those keep their labels, and the teacher's weights still fit them.
    """
    target, taught = options.target_steps, teacher.distilled_steps
    usable = len(teacher)
    if teacher.config.prediction_type == "epsilon" and not taught:
        family = teacher.family
        usable = family.steps_below(min(_HIGHEST_EPSILON_SIGMA_BAR, family.tuning(teacher.config.bounded_data).ceiling))
    if taught and (options.start_steps or taught) != taught:
        raise ValueError(f"the teacher is a {taught}-step student, so start_steps must be {taught}")

    if options.method == "trajectory":
        finest, counts = target, [target]
        if taught and (taught % target or taught == target):
            raise ValueError(f"target_steps must be a smaller divisor of the teacher's {taught} steps; got {target}")
    else:
        fitting = math.floor(math.log2(min(_DEFAULT_START_STEPS, usable) / target))
        finest = options.start_steps or taught or target * 2 ** max(1, fitting)
        counts = [finest >> halvings for halvings in range(1, (finest // target).bit_length())]
        if not counts or target << len(counts) != finest:
            raise ValueError(
                f"halving {finest} steps never reaches target_steps={target}; start from {target} times a power of two"
            )
    if finest > usable:
        raise ValueError(f"{finest} steps do not fit in the teacher's {usable} usable timesteps")

    schedule: dict[str, Any] = {"trained_betas": teacher.betas[: usable - usable % finest]}
    return [
        GeneralizedDDIMScheduler(**schedule, prediction_type=teacher.config.prediction_type, distilled_steps=steps)
        for steps in counts
    ]


def trainable_copy(teacher: UNet2DModel) -> UNet2DModel:
    """The teacher without dropout, and without the variance channels that stock DDIM cannot take."""
    channels = teacher.config.in_channels
    config = {key: value for key, value in teacher.config.items() if not key.startswith("_")}
    student = UNet2DModel.from_config(config | {"dropout": 0.0, "out_channels": channels})
    classes, weights = Classes.of_model(teacher.config), teacher.state_dict()
    student.register_to_config(**replace(classes, null_row=None).config if classes else {})  # which it never learns
    student.load_state_dict(weights | {name: weights[name][:channels] for name in ("conv_out.weight", "conv_out.bias")})
    return student
