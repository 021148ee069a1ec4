"""Any pipeline as a plain function from a noisy sample to the model's output, guidance and all."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddim_ext import checks
from ddim_ext.jobs.parts import key_of
from ddim_ext.jobs.storage import read_tensors, write_tensors
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.runtime import default_batch_size
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.calibrated import MAX_SIDE

_OURS_TO_SET = ("generator", "latents", "output_type", "timesteps", "sigmas")


class _Answered(Exception):
    """Leaves the pipeline before it decodes images that no one wants."""


class _Relay(BaseScheduler):
    """A scheduler that keeps each model output, and hands the pipeline the next sample to ask about."""

    def ask(self, samples: list[Tensor], timestep: Tensor) -> None:
        """The pipeline's first call is on its own input, and one more follows for each of `samples`."""
        self.waiting, self._timestep = samples, timestep
        self.outputs: list[Tensor] = []

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        self.timesteps = self._timestep.repeat(len(self.waiting) + 1).to(device)

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample  # the caller has scaled it

    def step(self, model_output: Tensor, timestep: Any, sample: Tensor, return_dict: bool = True, **_: Any) -> Any:
        self.outputs.append(model_output[:, : sample.shape[1]].float().cpu())
        if not self.waiting:
            raise _Answered
        following = self.waiting.pop(0).to(sample)
        return self._output(following, following, sample.dtype, return_dict)


class Probe:
    """Asks a copy of `pipe` about any number of its batches. `count` hears of every image's call.

    Given a folder of `answers`, it keeps each one there under its question, and never asks twice.
    """

    def __init__(
        self,
        pipe: Any,
        scheduler: BaseScheduler,
        keywords: Mapping[str, Any],
        count: Callable[[int], Any],
        answers: Path | None,
    ) -> None:
        if taken := keywords.keys() & _OURS_TO_SET:
            raise ValueError(f"calibrate sets {', '.join(sorted(taken))} itself")
        self._relay, self._count = _Relay({}, **scheduler.model_options), count
        self._keywords, self.spent = dict(keywords), 0
        self._answers = answers
        if type(pipe).__name__ in ("DDPMPipeline", "DDIMPipeline", "LDMPipeline", "ScoreSdeVePipeline"):
            pipe = GeneralizedDDIMPipeline(pipe.unet, scheduler)  # the same function, on the tuned path
        self._pipe = copy.copy(pipe)
        self._pipe.scheduler = self._relay
        self._pipe.set_progress_bar_config(disable=True)
        if isinstance(pipe, GeneralizedDDIMPipeline) and "class_labels" not in keywords:
            size = self._keywords.setdefault("batch_size", min(16, default_batch_size(pipe.device, pipe.image_shape)))
            if pipe.num_classes:
                self._keywords["class_labels"] = (
                    torch.arange(size) * max(1, pipe.num_classes // size) % pipe.num_classes
                )
        self._takes_latents = "latents" in inspect.signature(pipe.__call__).parameters
        self.model = next(getattr(pipe, name) for name in ("unet", "transformer") if hasattr(pipe, name))
        self.dtype = self._pipe.network.dtype if isinstance(pipe, GeneralizedDDIMPipeline) else self.model.dtype

        self.batch_size, *self.shape = self._run([], scheduler.timesteps[0])[0].shape
        self._spend(self.batch_size)
        if len(self.shape) != 3:
            raise ValueError(f"calibration needs samples with channels, height and width; got shape {self.shape}")
        checks.whole_number("a calibration's height and width", max(self.shape[1:]), 1, MAX_SIDE)

    def call_cost(self, images: int) -> int:
        """Image calls for one question. A pipeline that takes no latents first spends a call on its own noise."""
        return images + (0 if self._takes_latents else self.batch_size)

    def __call__(self, samples: Tensor, timestep: Tensor, _: Tensor | None = None) -> Tensor:
        if self._answers is None:
            output = self._ask(samples, timestep)
        else:
            question = hashlib.sha256(samples.contiguous().numpy().data).hexdigest(), timestep.item()
            path = self._answers / f"{key_of(question)}.safetensors"
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                write_tensors(path, {"output": self._ask(samples, timestep)})
            output = read_tensors(path)[0]["output"]
        self._spend(self.call_cost(len(samples)))
        return output

    def _spend(self, calls: int) -> None:
        self.spent += calls
        self._count(calls)

    def _ask(self, samples: Tensor, timestep: Tensor) -> Tensor:
        batches = list(samples.split(self.batch_size))
        if not self._takes_latents:
            return torch.cat(self._run(batches, timestep)[1:])
        dtype = torch.float32 if isinstance(self._pipe, GeneralizedDDIMPipeline) else self.model.dtype
        return torch.cat(self._run(batches[1:], timestep, latents=batches[0].to(dtype)))

    def _run(self, later: list[Tensor], timestep: Tensor, **first: Tensor) -> list[Tensor]:
        self._relay.ask(later, timestep)
        with suppress(_Answered):
            self._pipe(**self._keywords, **first, num_inference_steps=1, generator=torch.Generator().manual_seed(0))
        self._pipe.maybe_free_model_hooks()
        outputs = self._relay.outputs
        if self._relay.waiting or not outputs:
            raise ValueError(f"{type(self._pipe).__name__} does not run its scheduler's whole grid from pure noise")
        if not all(each.isfinite().all() for each in outputs):
            raise ValueError("the network gave values that are not finite; check its weights and precision")
        return outputs
