"""A batch on a CPU, in pieces that fit the cache, each on its own cores.

Cores that share one piece wait for each other after every operator, and for Python before the next.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

# Values in a piece's widest layer. Below the first, streams spend their time waiting for Python's lock.
_FEWEST_VALUES, _MOST_VALUES = 2**18, 2**19
_MOST_STREAMS = 8  # more would wait for that lock too, so further cores join these


def in_streams(work: Callable[..., Tensor], values: int, *inputs: Tensor | None) -> Tensor:
    """`work(*inputs)`, where each sample's result depends on that sample alone and it has so many `values`."""
    assert inputs[0] is not None
    count, threads = len(inputs[0]), torch.get_num_threads() if torch.backends.openmp.is_available() else 1
    most = max(1, min(count, count * values // _FEWEST_VALUES, _MOST_STREAMS))
    streams = max(range(1, min(most, threads) + 1), key=lambda streams: (threads // streams * streams, streams))
    pieces = min(count, streams * -(-count * values // (_MOST_VALUES * streams)))
    if pieces <= 1:
        return work(*inputs)
    columns = [[None] * pieces if each is None else each.tensor_split(pieces) for each in inputs]
    each_piece = map if streams == 1 else _workers(streams, threads, os.getpid()).map
    return torch.cat(list(each_piece(work, *columns)))


@lru_cache(4)
def _workers(streams: int, threads: int, process: int) -> ThreadPoolExecutor:
    """For one process, since a fork has none of its parent's threads."""
    pool, all_started = ThreadPoolExecutor(streams), threading.Barrier(streams)

    def start(_: int) -> None:
        torch.get_num_threads()  # or the thread's first operator would set its count again
        torch.set_num_threads(threads // streams)
        all_started.wait()

    list(pool.map(start, range(streams)))
    torch.set_num_threads(threads)  # threads that start later take the last count that was set
    return pool
