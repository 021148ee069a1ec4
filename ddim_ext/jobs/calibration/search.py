"""The grid of a calibration: a rule of thumb, moved only where trials clearly do better."""

from collections.abc import Callable

import torch
from torch import Tensor

from ddim_ext.core import grids

_MOVES = (1.5, 1.35, 1.25)  # factors on a grid's top, bottom and power
_STANDARD_ERRORS = 1.5  # a few dozen noises rank near grids by chance
_CLEAR_GAIN = 0.05  # error alone favours a high last call, which leaves grain, and a trial a high first one


def search_grid(steps: int, sigma_bars: Tensor, errors_of: Callable[[Tensor], Tensor], trials: int) -> Tensor:
    """Scale one parameter at a time for as long as that helps, then again with smaller factors.

    `errors_of` gives each noise's error on a grid, and is called at most `trials` times.
    """
    highest = float(sigma_bars[sigma_bars.isfinite()][-1])
    tried: dict[tuple[int, ...], Tensor] = {}

    def grid_of(shape: list[float]) -> Tensor:
        return grids.warped_timesteps(steps, *shape, sigma_bars=sigma_bars)

    def beats(shape: list[float], rival: list[float]) -> bool:
        keys = [tuple(grid_of(each).tolist()) for each in (shape, rival)]
        if keys[0] == keys[1] or len(tried.keys() | keys) > trials:
            return False
        for key in keys:
            if key not in tried:
                tried[key] = errors_of(torch.tensor(key)).clamp(min=1e-12).log()
        # In logarithms and in pairs, so that the few paths that change course do not decide.
        changes = tried[keys[0]] - tried[keys[1]]
        return bool(changes.mean() + _STANDARD_ERRORS * changes.std() / len(changes) ** 0.5 < -_CLEAR_GAIN)

    # A fitted update can start lower and stop higher than a fixed solver.
    scale = steps / 5
    bottom = max(0.02, 0.29 / scale**2) if steps >= 5 else 0.36 / scale**2.3  # fewer leave no call for fine detail
    best = [min(highest, max(20, 5 * steps - 3)), bottom, min(0.5, 0.5 / scale**0.3)]
    for refinement in (1, 0.5, 0.25):
        for axis, move in enumerate(_MOVES):
            for factor in (move**refinement, move**-refinement):
                before = best
                while beats(moved := [*best[:axis], best[axis] * factor, *best[axis + 1 :]], best):
                    best = moved
                if best is not before:
                    break
    return grid_of(best)
