"""The network as a calibration calls it: counted, and never asked the same thing twice."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ddim_ext.calibration.hosts import Host
from ddim_ext.io.shards import Shards, key_of


class Probe:
    """`count` hears of every single-sample call. Given a folder of `answers`, each is kept there under its question."""

    def __init__(self, host: Host, count: Callable[[int], Any], answers: Path | None) -> None:
        self.host, self._count, self.spent = host, count, 0
        self._answers = None if answers is None else Shards(answers, "output")
        self._spend(host.setup_calls)

    def cost(self, samples: int) -> int:
        return samples + self.host.calls_per_question

    def __call__(self, samples: Tensor, timestep: Tensor, indices: range) -> Tensor:
        if self._answers is None:
            output = self.host.ask(samples, timestep, indices)
        else:
            key = key_of(
                [hashlib.sha256(samples.contiguous().numpy().data).hexdigest(), timestep.item(), indices.start]
            )
            if key not in self._answers:
                self._answers.write(key, self.host.ask(samples, timestep, indices))
            output = self._answers.read(key)
        self._spend(self.cost(len(samples)))
        return output

    def _spend(self, calls: int) -> None:
        self.spent += calls
        self._count(calls)
