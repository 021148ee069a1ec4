"""Spends a budget of network calls on paths, a grid search, the fit, and its comparison with other samplers."""

import math
from typing import Any

import torch
from torch import Tensor

from ddim_ext.calibration.fitting import Fitter
from ddim_ext.calibration.paths import Paths
from ddim_ext.calibration.probe import Probe
from ddim_ext.calibration.rivals import best_stock, linearised
from ddim_ext.calibration.scheduler import pack_updates
from ddim_ext.calibration.search import search_grid
from ddim_ext.calibration.update.basis import BANDS
from ddim_ext.calibration.update.step import Update
from ddim_ext.core.clipping import Clipping
from ddim_ext.core.denoiser import NetworkCall, denoiser_of
from ddim_ext.core.families.score import Score
from ddim_ext.core.metrics import pixel_error, require_converged
from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.core.ode import ODEPlan
from ddim_ext.core.plans import Plan, sample
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.stock import strong_stock_schedulers

_CHECK_NOISES = 16
_CONVERGENCE_NOISES = 4
_SEARCH_NOISES = 64
_SEARCH_SHARE = 0.1  # of the budget, at most: more paths usually buy more
_RIVALS_SHARE = 0.05  # of the budget, for more stock schedulers than the fewest that tell the best
_FEWEST_TRIALS = 6
_HALF_PRECISION_NOISE = 0.002  # the spread of a bfloat16 network's output about its float32 value
_PATH_BYTES = 2**31


class Calibration:
    """The first paths choose the grids, and what the budget then has left buys more."""

    def __init__(self, probe: Probe, ode: ProbabilityFlowScheduler, counts: list[int], budget: int, seed: int) -> None:
        self._probe, self._host, self._ode = probe, probe.host, ode
        self._counts, self._budget, self._seed = counts, budget, seed
        self._family = ode.family.with_mu(self._host.mu)
        self._ceiling = self._family.tuning(ode.config.bounded_data).ceiling
        self._path_plan = self._ode_plan(min(ode.most_tuned_steps, max(24, math.ceil(3.6 * counts[-1]))))
        self._rivals = strong_stock_schedulers(ode, self._host.mu)
        self._checked, self._rival_runs, self.clips = self._whole_batches(_CHECK_NOISES), 0, False
        if (least := self._cost(2 * self._checked, 0)) > budget:
            batch = self._host.batch_multiple
            raise ValueError(f"these step counts, in batches of {batch}, need max_network_calls of at least {least}")

    def _ode_plan(self, steps: int) -> Plan:
        return self._ode.make_plan(steps, mu=self._host.mu)

    def _whole_batches(self, count: int) -> int:
        return self._host.batch_multiple * math.ceil(count / self._host.batch_multiple)

    @property
    def _rival_cost(self) -> int:
        """Of one stock scheduler at each step count and at twice that."""
        return 3 * sum(self._counts) * self._probe.cost(self._checked)

    def _cost(self, total: int, solved: int) -> int:
        """The calls that will have been made in the end, with `total` paths, of which `solved` are at hand."""
        cost = self._probe.cost
        paths = len(self._path_plan) * (cost(total - solved) + (0 if solved else cost(0)))
        fits = sum(self._counts) * (cost(total) + cost(self._checked))
        return self._probe.spent + paths + fits + self._rival_runs * self._rival_cost

    def _spare(self, solved: int) -> int:
        """What is left once the check noises have their paths."""
        return self._budget - self._cost(solved + self._checked, solved)

    def _affordable(self, solved: int) -> int:
        least, batch = max(solved, self._checked) + self._checked, self._host.batch_multiple
        most = _PATH_BYTES // (8 * len(self._path_plan) * math.prod(self._host.shape))
        extra = (self._budget - self._cost(least, solved)) // (len(self._path_plan) + sum(self._counts))
        return least + max(0, min(extra, most - least)) // batch * batch

    def _solve(self, indices: range) -> Paths:
        noise = draw_noise(generators_for(self._seed, indices, "calibration"), self._host.shape)
        return Paths.solve(self._probe, self._path_plan, noise, indices)

    def _fitter(self, paths: Paths, fitted: int) -> Fitter:
        # These networks' outputs are rounded already, and a score network never runs in them.
        is_rounded = self._host.dtype in (torch.bfloat16, torch.int8)
        rounding = 0 if is_rounded or isinstance(self._family, Score) else _HALF_PRECISION_NOISE
        clipping = self._path_plan.clipping
        clipping = Clipping(bound=clipping.guard if self.clips else None, thresholding=clipping.thresholding)
        return Fitter(self._probe, self._family, clipping, paths, fitted, rounding)

    def fit_all(self) -> dict[str, dict[str, Any]]:
        calls, share = sum(self._counts), int(_SEARCH_SHARE * self._budget)
        wanted = min(_SEARCH_NOISES, share // (_FEWEST_TRIALS * calls), (self._affordable(0) - self._checked) // 2)
        searched = max(self._checked, wanted - wanted % self._host.batch_multiple)
        paths = self._solve(range(searched))
        self.clips = paths.clipped_share > 0.5
        fitter = self._fitter(paths, searched)
        self._check_convergence(paths, fitter)

        # Where the network is weak at high noise, the stand-in that ranks stock schedulers flatters most of them.
        fewest = 2 if self.clips or self._ceiling < self._family.noise_sigma_bar / 10 else 1
        runs = max(fewest, int(_RIVALS_SHARE * self._budget) // self._rival_cost)
        self._rival_runs = min(runs, len(self._rivals), self._spare(searched) // self._rival_cost)

        trials = min(share, self._spare(searched)) // (calls * self._probe.cost(searched))
        trials = trials if trials >= _FEWEST_TRIALS else 0
        model = self._family, self._ceiling, fitter.spectrum.max().sqrt().item()
        grids = [search_grid(steps, *model, fitter.trial_errors, trials) for steps in self._counts]

        paths = paths.joined(self._solve(range(searched, self._affordable(searched))))
        return {str(len(grid)): self._fit(paths, grid) for grid in grids}

    def _stand_in(self, paths: Paths, fitter: Fitter) -> NetworkCall:
        return linearised(self._family, paths, fitter.basis, fitter.spectrum)

    def _check_convergence(self, paths: Paths, fitter: Fitter) -> None:
        """Solve a few noises again in fewer calls: with the network, or with its stand-in if the budget is tight."""
        few, plan = (
            paths[: self._whole_batches(_CONVERGENCE_NOISES)],
            self._ode_plan(math.ceil(len(self._path_plan) / 2)),
        )
        is_affordable = len(plan) * self._probe.cost(len(few)) <= self._spare(len(paths))
        network = self._probe if is_affordable else self._stand_in(few, fitter)
        require_converged(paths.samples, sample(denoiser_of(network), plan, few.noise, {"indices": few.indices}))

    def _fit(self, paths: Paths, grid: Tensor) -> dict[str, Any]:
        steps, fitted = len(grid), len(paths) - self._checked
        fitter, check, ode = self._fitter(paths, fitted), paths[fitted:], self._ode_plan(steps)
        updates, samples = fitter.fit(grid)
        error = pixel_error(samples[fitted:], check.samples)
        ode_error = pixel_error(
            sample(denoiser_of(self._probe), ode, check.noise, {"indices": check.indices}), check.samples
        )
        if not error < ode_error:
            assert isinstance(ode, ODEPlan)
            # The solver's own rows, the same in every band.
            rows, channels = ode.variance_preserving_rows(), len(fitter.basis.colours)
            updates = [Update(row.float()[:, None, None].expand(-1, channels, BANDS)) for row in rows]
            grid, error = ode.grid, ode_error
        entry = {"timesteps": grid.tolist(), "error": error, "ode_error": ode_error}
        for suffix, calls in (("", steps), ("_2x", 2 * steps)) if self._rival_runs else ():
            if best := best_stock(
                self._rivals, calls, check, self._stand_in(check, fitter), self._probe, self._rival_runs
            ):
                entry |= {f"stock{suffix}": best[0], f"stock_error{suffix}": best[1]}
        return entry | {"updates": pack_updates(fitter.basis.colours, updates)}
