"""The grid of a calibration: a rule of thumb, moved only where trials clearly do better."""

from collections.abc import Callable

from torch import Tensor

from ddim_ext.core import grids
from ddim_ext.core.families import Family

_MOVES = (1.5, 1.35, 1.25)  # factors on a grid's top, bottom and power
_USUAL_LAYOUT_SCALES = (8, 25)  # for which the rule of thumb holds. Beyond them its top is scaled.
_STANDARD_ERRORS = 1.5  # a few dozen noises rank near grids by chance
# A smaller gain may be an artefact. Error falls when the last call is raised, though that leaves grain.
# And a trial lacks the layout correction, so it prefers a higher first call than the full fit does.
_CLEAR_GAIN = 0.05


def search_grid(
    steps: int, family: Family, ceiling: float, layout_scale: float, errors_of: Callable[[Tensor], Tensor], trials: int
) -> Tensor:
    """Scale one parameter at a time for as long as that helps, then again with smaller factors.

    `layout_scale` is the deviation of the data's strongest coefficient: near that σ̄, the layout forms.
    `errors_of` gives each noise's error on a grid, and is called at most `trials` times.
    """
    highest = min(ceiling, family.sigma_bar_range[1])
    tried: dict[tuple[float, ...], Tensor] = {}

    def grid_of(shape: list[float]) -> Tensor:
        return grids.warped_grid(family, steps, min(highest, shape[0]), *shape[1:])

    def beats(shape: list[float], rival: list[float]) -> bool:
        candidates = [grid_of(each) for each in (shape, rival)]
        keys = [tuple(each.tolist()) for each in candidates]
        if keys[0] == keys[1] or len(tried.keys() | keys) > trials:
            return False
        for key, grid in zip(keys, candidates, strict=True):
            if key not in tried:
                tried[key] = errors_of(grid).clamp(min=1e-12).log()
        # In logarithms and in pairs, so that the few paths that change course do not decide.
        changes = tried[keys[0]] - tried[keys[1]]
        return bool(changes.mean() + _STANDARD_ERRORS * changes.std() / len(changes) ** 0.5 < -_CLEAR_GAIN)

    # A fitted update can start lower and stop higher than a fixed solver.
    scale = steps / 5
    bottom = max(0.02, 0.29 / scale**2) if steps >= 5 else 0.36 / scale**2.3  # fewer leave no call for fine detail
    size = layout_scale / min(max(layout_scale, _USUAL_LAYOUT_SCALES[0]), _USUAL_LAYOUT_SCALES[1])
    best = [min(highest, max(20, 5 * steps - 3) * max(1 / 3, size)), bottom, min(0.5, 0.5 / scale**0.3)]
    for refinement in (1, 0.5, 0.25):
        for axis, move in enumerate(_MOVES):
            for factor in (move**refinement, move**-refinement):
                before = best
                while beats(moved := [*best[:axis], best[axis] * factor, *best[axis + 1 :]], best):
                    best = moved
                if best is not before:
                    break
    return grid_of(best)
