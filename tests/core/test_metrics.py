import pytest
import torch
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import mmd2
from torch_fidelity.metric_prc import prc_features_to_metric

from ddim_ext.core import metrics


def moments(features):
    return metrics.mean_and_covariance(len(features), features.sum(0), features.T @ features)


@pytest.mark.parametrize("count", [10, 200])
def test_distances_equal_torch_fidelitys(count):
    a, b = torch.randn(count, 32, dtype=torch.float64), 0.9 * torch.randn(count, 32, dtype=torch.float64) + 0.2
    theirs = fid_statistics_to_metric(fid_features_to_statistics(a), fid_features_to_statistics(b), False)
    assert metrics.frechet_distance(*moments(a), *moments(b), a)[0] == pytest.approx(*theirs.values(), rel=1e-5)
    kernels = [((x @ y.T / 32 + 1) ** 3).numpy() for x, y in ((a, a), (a, b), (b, b))]
    assert metrics.kernel_distance(a, b)[0] == pytest.approx(mmd2(*kernels))
    expected = prc_features_to_metric(a, b, verbose=False)
    assert metrics.coverage(a, b) == pytest.approx(expected["precision"])
    assert metrics.coverage(b, a) == pytest.approx(expected["recall"])


@pytest.mark.parametrize(("count", "lowest", "highest"), [(400, 0.8, 1.2), (40, 1, 1.4)])
def test_fids_standard_error_is_its_spread(count, lowest, highest):
    """With fewer samples than features it errs high, as a jackknife does."""
    scales = torch.arange(1, 129, dtype=torch.float64).rsqrt()
    reference = moments(torch.randn(1000, 128) * scales)
    draws = 0.9 * torch.randn(200, count, 128) * scales + 0.05
    found = (metrics.frechet_distance(*moments(a), *reference, a) for a in draws)
    values, errors = torch.tensor([(value, metrics.standard_error(influences)) for value, influences in found]).T
    assert lowest < errors.mean() / values.std() < highest


def test_kids_standard_error_is_its_spread():
    draws = torch.tensor([metrics.kernel_distance(torch.randn(100, 8) + 0.5, torch.randn(150, 8)) for _ in range(300)])
    assert draws[:, 1].mean().item() == pytest.approx(draws[:, 0].std().item(), rel=0.15)
