"""Schedulers that remember earlier calls, and so must know where on the grid they are."""

from typing import Any

import torch
from torch import Tensor

from ddim_ext.core.plans import Plan
from ddim_ext.schedulers.base import BaseScheduler, Timestep, host_value
from ddim_ext.schedulers.runs import Run


class MultistepScheduler(BaseScheduler):
    """A run begins at `set_begin_index`, or else at its first timestep, and then takes the grid in order."""

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Begin the next run at this entry of `timesteps`."""
        self._keep(Run(self._run.choice, int(begin_index)))

    def _first_index(self, plan: Plan, timestep: Timestep, sample: Tensor) -> int | Tensor:
        value = host_value(timestep)
        index = plan.index_of(torch.as_tensor(timestep) if value is None else value, sample)
        if index is None:
            raise ValueError(f"timestep {value} is not on the grid that set_timesteps chose")
        return index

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
        self._follow_edits()
        choice, begin, calls, last = self._run
        if (plan := choice.plan) is None:
            raise ValueError("call set_timesteps before step")
        begin = self._first_index(plan, timestep, sample) if begin is None else begin
        index, done = begin + calls, calls + 1
        if not isinstance(index, Tensor):
            done = index + 1
            if (value := host_value(timestep)) is not None and not (index < len(plan) and plan.is_at(index, value)):
                raise ValueError(
                    f"timestep {value} is not entry {index} of {plan.timesteps.tolist()}, where this run stands; "
                    "call set_timesteps or set_begin_index to begin another"
                )
        step = self._take_step(plan, index, model_output, sample, last)
        self._keep(Run(choice) if done == len(plan) else Run(choice, begin, calls + 1, step))
        return self._output(step, sample.dtype, return_dict)
