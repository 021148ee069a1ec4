import pytest
import torch

from ddim_ext.core.bound import discretised_gaussian_nll


@pytest.mark.parametrize("mean", [0.3, -1.2, 5.0])
def test_the_discretised_gaussian_sums_to_one(mean):
    levels = torch.linspace(-1, 1, 256, dtype=torch.float64)[:, None]
    bits = discretised_gaussian_nll(levels, torch.tensor(mean), torch.tensor(1e-4))
    assert bits.isfinite().all() and (2**-bits).sum().item() == pytest.approx(1)
