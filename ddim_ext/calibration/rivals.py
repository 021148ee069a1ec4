"""The best stock scheduler at a call count, for the price of running one or two.

A linear stand-in for the network ranks them all, and the network itself then measures the leaders.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ddim_ext.calibration.paths import Paths
from ddim_ext.calibration.update.basis import Basis
from ddim_ext.core.denoiser import NetworkCall
from ddim_ext.core.families import Family
from ddim_ext.core.metrics import pixel_error
from ddim_ext.schedulers.stock import run_scheduler

_PURE_NOISE = 1e4  # a σ̄ that stands for infinity


def linearised(family: Family, paths: Paths, basis: Basis, spectrum: Tensor) -> NetworkCall:
    """The network near these paths: its estimate on each, plus a Wiener filter of the sample's distance from it."""

    def network(inputs: Tensor, timestep: Tensor, indices: range) -> Tensor:
        call = family.call_at(timestep.double())
        sigma_bar = call.sigma_bar.clamp(max=_PURE_NOISE)
        sample = inputs / call.input_scale
        offset = basis.analyse(sample / family.level(sigma_bar).alpha - paths.point_at(float(sigma_bar)))
        response = basis.samples(basis.planes(offset * spectrum / (spectrum + sigma_bar**2)))
        return (paths.estimate_at(float(sigma_bar)) + response - call.sample_weight * sample) / call.output_weight

    return network


def best_stock(
    schedulers: Mapping[str, Any], calls: int, paths: Paths, stand_in: NetworkCall, network: NetworkCall, runs: int
) -> tuple[str, float] | None:
    """The name and the error of the best among `runs` leaders. A second is the plain one, which alone can clip."""

    def error_of(name: str, model: NetworkCall) -> float:
        try:
            samples = run_scheduler(model, schedulers[name], calls, paths.noise, {"indices": paths.indices})
        except AssertionError, IndexError, RuntimeError, ValueError:
            if model is network:
                raise
            return math.inf  # stock fails on some grids, such as Karras's over a cosine schedule
        return pixel_error(samples.nan_to_num(math.inf), paths.samples)

    expected = {name: error_of(name, stand_in) for name in schedulers}
    ranked = sorted((name for name in expected if math.isfinite(expected[name])), key=expected.__getitem__)
    leaders = dict.fromkeys([*ranked[:1], *(name for name in list(schedulers)[:1] if name in ranked), *ranked[1:]])
    errors = {name: error_of(name, network) for name in list(leaders)[:runs]}
    return min((each for each in errors.items() if math.isfinite(each[1])), key=lambda each: each[1], default=None)
