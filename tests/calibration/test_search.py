import torch

from ddim_ext import ProbabilityFlowScheduler
from ddim_ext.calibration.search import search_grid


def test_the_grid_moves_for_a_clear_gain_and_not_for_chance():
    model, trials = (ProbabilityFlowScheduler().family, float("inf"), 15), []

    def errors_of(grid):
        trials.append(grid)
        return (1 + (grid[0] - 650).abs() / 200) * (0.05 * torch.randn(32)).exp()

    start = search_grid(5, *model, None, 0)
    assert search_grid(5, *model, lambda _: (0.2 * torch.randn(32)).exp(), 5).equal(start)
    assert abs(search_grid(5, *model, errors_of, 8)[0] - 650) < 40 < abs(start[0] - 650) and len(trials) <= 8
