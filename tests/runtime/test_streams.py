import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_unet

from ddim_ext.runtime.network import Network
from ddim_ext.runtime.streams import in_streams


@pytest.fixture(params=[1, 2, 3, 32])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_order_holds_and_no_core_is_used_twice(threads, count):
    used = {}

    def work(rows, nothing, others):
        used[threading.get_ident()] = torch.get_num_threads()
        return rows + others if nothing is None else rows

    rows = torch.arange(count)
    assert in_streams(work, 2**18, rows, None, 100 * rows).equal(101 * rows)
    assert sum(used.values()) <= threads
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads


def test_little_work_stays_whole_and_a_failure_reaches_the_caller(threads):
    assert in_streams(lambda rows: torch.tensor([len(rows)]), 100, torch.zeros(64)).tolist() == [64]
    with pytest.raises(ZeroDivisionError):
        in_streams(lambda rows: 1 / 0, 2**20, torch.zeros(4))


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_each_image_keeps_its_timestep_and_label(threads):
    unet = tiny_unet(num_class_embeds=3)
    inputs = torch.randn(9, 3, 96, 96), 100 * torch.arange(9), torch.arange(9) % 3
    torch.testing.assert_close(Network(unet, "fp32")(*inputs), unet(*inputs).sample, atol=1e-4, rtol=0)
