"""Schedulers that remember earlier calls, and so must know where on the grid they are."""

from typing import Any

import torch
from torch import Tensor

from ddim_ext.core import process
from ddim_ext.schedulers.base import BaseScheduler, Row, Table, Timestep, as_row, combine, host_value


class MultistepScheduler(BaseScheduler):
    """Runs a table from `ddim_ext.core.solvers`. A run may begin at any grid entry."""

    _table: Table | None = None

    def _use_table(self, grid: Tensor, table: Tensor, device: str | torch.device | None) -> None:
        """Run `table`, whose calls are at the timesteps of `grid`."""
        labels = self._labels(grid)
        levels = self.level_at(labels)
        clean_weights = torch.stack(process.clean_weights(self.config.prediction_type, levels), dim=-1)
        self.timesteps = (labels.float() if labels.is_floating_point() else labels).to(device)
        self.sigmas = torch.cat([levels.sigma_bar, torch.zeros(1)]).float()
        self._labels_table = Table(labels.double())
        self._table = Table(torch.cat([clean_weights.expand(len(table), -1, -1), table], dim=-1))
        self._restart()

    def rows(self) -> list[Tensor]:
        """For each call of a whole run, the weights on the state and on the estimates so far, newest first."""
        assert self._table is not None
        table = self._table.values
        return [table[min(call, len(table) - 1), call, 2 : call + 4] for call in range(table.shape[1])]

    def _restart(self, begin: int | Tensor | None = None) -> None:
        self._begin, self._calls = begin, 0
        self._history: list[Tensor] = []

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Begin the next run at this entry of `timesteps`."""
        self._restart(begin_index)

    def _next_row(self, timestep: Timestep, sample: Tensor) -> Row:
        if self._table is None:
            raise ValueError("call set_timesteps before step")
        value = host_value(timestep)
        if self._calls == len(self.timesteps):
            self._restart()
        if value is not None and not isinstance(self._begin, Tensor):
            position = self._position_of(value)
            row = self._table.on_host[len(self._history)][position]
        else:
            labels = self._labels_table.beside(sample)
            if self._begin is None:
                gaps = (labels - torch.as_tensor(timestep, device=sample.device).reshape(-1, 1)).abs()
                self._begin = len(labels) - 1 - gaps.flip(1).argmin(1)
            positions = torch.as_tensor(self._begin + self._calls, device=sample.device).flatten()
            row = as_row(self._table.beside(sample)[len(self._history)].index_select(0, positions), sample)
        self._calls += 1
        return row

    def _position_of(self, timestep: float) -> int:
        """The index of this call. A timestep other than the expected one begins a new run there."""
        labels = self._labels_table.on_host
        expected = len(labels) if self._begin is None else int(self._begin) + self._calls
        if expected < len(labels) and abs(labels[expected] - timestep) <= 1e-6 * timestep:
            return expected
        # Heun lists a level twice, and a step begins at the second.
        matches = [index for index, label in enumerate(labels) if abs(label - timestep) <= 1e-6 * timestep]
        if not matches:
            raise ValueError(f"timestep {timestep} is not on the grid that set_timesteps chose")
        self._restart(matches[-1])
        return matches[-1]

    def _advance(self, row: Row, state: Tensor, clean: Tensor) -> Tensor:
        assert self._table is not None
        estimates = [clean, *self._history]
        self._history = estimates[: len(self._table.on_host) - 1]
        return combine(row[2:], [state, *estimates])

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Move to the next grid entry. The step is deterministic: stock pipelines pass the other keywords unasked."""
        if eta:
            raise ValueError(f"{type(self).__name__} is deterministic; for eta={eta} use GeneralizedDDIMScheduler")
        row = self._next_row(timestep, sample)
        state, clean = self._estimate_clean(row[:2], sample, model_output)
        return self._output(self._advance(row, state, clean), clean, sample.dtype, return_dict)
