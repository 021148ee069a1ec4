"""Inpainting with a model that was not trained for it."""

from torch import Tensor

from ddim_ext.core.clipping import clamped
from ddim_ext.core.denoiser import Call, Conditions, Denoiser, Estimate
from ddim_ext.core.plans import Plan

_GAIN = 2.0  # a denoiser passes on at most all of a push, so feedback up to this is stable


def holding_known(denoiser: Denoiser, plan: Plan, clean: Tensor, known: Tensor) -> Denoiser:
    """A denoiser for one run of `plan`, whose estimates are `clean` where `known` is 1.

    At high noise the network barely sees the known part, and so fills the rest without regard to it. Here that part of
    its input is pushed, call by call, until its own estimate agrees there. For Gaussian data, the rest of that estimate
    is then the exact conditional mean.
    """
    alphas = iter(plan.family.level(plan.sigma_bars).alpha.tolist())
    push, last_level = 0 * clean, None

    def denoise(sample: Tensor, call: Call, conditions: Conditions) -> Estimate:
        nonlocal push, last_level
        if last_level is not None:
            push = push * (call.sigma_bar / last_level)  # with less noise, less is needed
        estimate = denoiser(sample + next(alphas) * push, call, conditions)
        found = clamped(estimate.clean, plan.clipping.bound)
        push, last_level = push + _GAIN * known * (clean - found), min(call.sigma_bar, plan.family.sigma_bar_range[1])
        return estimate._replace(clean=found.lerp(clean, known))

    return denoise
