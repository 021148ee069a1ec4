"""Whatever is calibrated, as a plain function from noisy samples to the model's outputs, guidance and all."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext import checks
from ddim_ext.calibration.binding import network_of
from ddim_ext.core.families import Family
from ddim_ext.core.plans import Step
from ddim_ext.models.classes import Classes
from ddim_ext.models.guidance import Guidance, guided
from ddim_ext.models.unets import label_conditions, sample_shape
from ddim_ext.runtime.devices import default_batch_size, in_fitting_batches
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.precision import without_int8
from ddim_ext.schedulers.base import BaseScheduler
from ddim_ext.schedulers.runs import Choice

# These call their `unet` and do nothing else, so it can run on the tuned path.
_PLAIN_PIPELINES = ("DDPMPipeline", "DDIMPipeline", "LDMPipeline", "ScoreSdeVePipeline")
_OURS_TO_SET = ("generator", "latents", "output_type", "timesteps", "sigmas")
_VALUES_IN_A_BATCH = 16 * 3 * 32 * 32

type PromptsAt = Callable[[Sequence[int]], Mapping[str, Any]]  # a pipeline's keywords for the noises of these indices


class Host(ABC):
    shape: tuple[int, ...]
    model: Any
    dtype: torch.dtype
    batch_multiple = 1
    """Questions come in multiples of this many samples."""
    setup_calls = 0
    calls_per_question = 0
    """Single-sample calls that are spent before the first question, and with each."""
    mu: float | None = None
    guidance_scale: float | None = None

    @abstractmethod
    def ask(self, samples: Tensor, timestep: Tensor, indices: range) -> Tensor:
        """The outputs, in float32 on the CPU. `indices` number the samples' noises, and so choose their conditions."""


class FunctionHost(Host):
    """`network(sample, timestep, **conditions)`. Each noise gets one row of the conditions that have rows."""

    def __init__(
        self,
        network: Callable[..., Any],
        shape: Sequence[int],
        conditions: Mapping[str, Any],
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        for side in shape:
            checks.whole_number("each side in sample_shape", side, 1)
        self.shape, self._network, self._conditions = tuple(shape), guided(network, guidance), dict(conditions)
        self.guidance_scale = guidance and guidance.scale
        owner = getattr(network, "__self__", network)
        self.model = network.model if isinstance(network, Network) else owner if isinstance(owner, nn.Module) else None

        tensors = {name: each for name, each in conditions.items() if isinstance(each, Tensor) and each.ndim}
        lengths = {name: len(each) for name, each in tensors.items()}
        if len({*lengths.values()} - {1}) > 1 or 0 in lengths.values():
            raise ValueError(f"each tensor in conditions needs the same number of rows, or one row; got {lengths}")
        self._with_rows = tensors.keys()
        # In a random order, because data sets are often sorted.
        self._order = torch.randperm(max(lengths.values(), default=1), generator=torch.Generator().manual_seed(0))

        weights = (
            [each for each in self.model.parameters() if each.is_floating_point()] if self.model is not None else []
        )
        example = next(iter([*weights, *tensors.values()]), torch.empty(0))
        self._device = device or example.device
        self._input_dtype = weights[0].dtype if weights and not isinstance(network, Network) else torch.float32
        self.dtype = network.dtype if isinstance(network, Network) else self._input_dtype
        self.batch_size = max(1, _VALUES_IN_A_BATCH // torch.Size(shape).numel()) if batch_size is None else batch_size
        checks.whole_number("batch_size", self.batch_size, 1)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A module fresh from training still has its dropout on."""
        training = [each for each in self.model.modules() if each.training] if self.model is not None else []
        for each in training:
            each.training = False
        try:
            yield
        finally:
            for each in training:
                each.training = True

    def ask(self, samples: Tensor, timestep: Tensor, indices: range) -> Tensor:
        rows = self._order[torch.tensor(indices) % len(self._order)]

        def ask(places: Sequence[int]) -> Tensor:
            batch = slice(places[0], places[-1] + 1)
            return self._ask_batch(samples[batch], timestep, rows[batch])

        return torch.cat([output for _, output in in_fitting_batches(range(len(samples)), ask, self)])

    def _ask_batch(self, samples: Tensor, timestep: Tensor, rows: Tensor) -> Tensor:
        conditions = self._conditions | {
            name: self._conditions[name][rows % len(self._conditions[name])].to(self._device)
            for name in self._with_rows
        }
        timesteps = timestep.repeat(len(samples)).to(self._device)
        output = self._network(samples.to(self._device, self._input_dtype), timesteps, **conditions)
        output = getattr(output, "sample", output)
        if not isinstance(output, Tensor):
            raise ValueError(f"the network must return a tensor; got a {type(output).__name__}")
        return output.float().cpu()


class _Answered(Exception):
    """Leaves the pipeline before it decodes images that no one wants."""


class _Relay(BaseScheduler):
    """A scheduler that keeps each model output, and hands the pipeline the next sample to ask about."""

    mu: float | None = None

    def ask(self, samples: list[Tensor], timestep: Tensor) -> None:
        """The pipeline's first call is on its own input, and one more follows for each of `samples`."""
        self.waiting, self._timestep = samples, timestep
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def _first_choice(self, family: Family) -> Choice:
        return super()._first_choice(family)._replace(init_noise_sigma=1.0)  # the caller has scaled its samples

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def set_timesteps(
        self,
        num_inference_steps: Any = None,
        device: Any = None,
        timesteps: Any = None,
        sigmas: Any = None,
        mu: Any = None,
    ) -> None:
        self.mu, timesteps = None if mu is None else float(mu), self._timestep.repeat(len(self.waiting) + 1)
        sigma_bars = torch.cat([self.family.sigma_bar_at(timesteps.double()), torch.zeros(1)])
        self.timesteps, self.sigmas = timesteps.to(device), self.family.sigmas(sigma_bars).float()

    def set_begin_index(self, begin_index: int = 0) -> None:
        pass

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Any) -> Tensor:
        raise ValueError("a calibration runs from pure noise, and this pipeline begins from a picture")

    def step(self, model_output: Tensor, timestep: Any, sample: Tensor, return_dict: bool = True, **_: Any) -> Any:
        self.inputs.append(sample)
        self.outputs.append(model_output[:, : sample.shape[1]].float().cpu())
        if not self.waiting:
            raise _Answered
        following = self.waiting.pop(0).to(sample)
        return self._output(Step(following, following, (), None), sample.dtype, return_dict)


class PipelineHost(Host):
    """Asks a copy of a stock pipeline about batches, which have the same prompts unless `prompts_at` is given."""

    def __init__(
        self, pipe: Any, scheduler: BaseScheduler, keywords: Mapping[str, Any], prompts_at: PromptsAt | None = None
    ) -> None:
        self._relay, self._keywords = _Relay({}, **scheduler.model_options), dict(keywords)
        self._pipe = copy.copy(pipe)
        self._pipe.scheduler = self._relay
        self._pipe.set_progress_bar_config(disable=True)
        self.model = network_of(pipe)
        self.dtype = getattr(self.model, "inner_dtype", getattr(self.model, "dtype", torch.float32))
        self.guidance_scale = keywords.get("guidance_scale", default_guidance(pipe))

        self._run([], scheduler.timesteps[0])
        first, self.mu = self._relay.inputs[0], self._relay.mu
        # With guidance, DiT steps two copies of its latents, and reads only the first.
        self._copies = 2 if len(first) % 2 == 0 and torch.equal(*first.chunk(2)) else 1
        self.shape, self._latents_dtype = tuple(first.shape[1:]), first.dtype
        self.batch_multiple = self.setup_calls = len(first) // self._copies
        self._takes_latents = "latents" in inspect.signature(pipe.__call__).parameters and self._copies == 1
        self.calls_per_question = 0 if self._takes_latents else self.batch_multiple  # spent on its own noise
        self._prompts_at = prompts_at if self._takes_latents else None

    def ask(self, samples: Tensor, timestep: Tensor, indices: range) -> Tensor:
        if self._prompts_at is None:
            return self._ask(samples, timestep)
        starts = range(0, len(samples), size := self.batch_multiple)
        return torch.cat(
            [self._ask(samples[at : at + size], timestep, **self._prompts_at(indices[at : at + size])) for at in starts]
        )

    def _ask(self, samples: Tensor, timestep: Tensor, **prompts: Any) -> Tensor:
        batches = [torch.cat([batch] * self._copies) for batch in samples.split(self.batch_multiple)]
        if not self._takes_latents:
            outputs = self._run(batches, timestep)[1:]
        else:
            latents = batches[0].to(self._latents_dtype)
            outputs = self._run(batches[1:], timestep, latents=latents, **prompts)
            if not torch.allclose(self._relay.inputs[0].cpu().float(), latents.float(), rtol=0.01):
                raise ValueError(
                    f"{type(self._pipe).__name__} changes the latents that it is given before its first step"
                )
        return torch.cat([output[: self.batch_multiple] for output in outputs])

    def _run(self, later: list[Tensor], timestep: Tensor, **first: Any) -> list[Tensor]:
        self._relay.ask(later, timestep)
        with suppress(_Answered):
            self._pipe(**self._keywords | first, num_inference_steps=1, generator=torch.Generator().manual_seed(0))
        self._pipe.maybe_free_model_hooks()
        if self._relay.waiting or not self._relay.outputs:
            raise ValueError(f"{type(self._pipe).__name__} does not run its scheduler's whole grid from pure noise")
        return self._relay.outputs


def default_guidance(pipe: Any) -> float | None:
    parameter = inspect.signature(pipe.__call__).parameters.get("guidance_scale")
    return None if parameter is None else parameter.default


def host_of_pipeline(
    pipe: Any, scheduler: BaseScheduler, keywords: Mapping[str, Any], prompts_at: PromptsAt | None, bears_int8: bool
) -> Host:
    if taken := keywords.keys() & _OURS_TO_SET:
        raise ValueError(f"calibrate sets {', '.join(sorted(taken))} itself")
    is_ours = hasattr(pipe, "checked_labels")
    if not is_ours and type(pipe).__name__ not in _PLAIN_PIPELINES:
        return PipelineHost(pipe, scheduler, keywords, prompts_at)
    known = {"batch_size", "class_labels", *("guidance_scale", "height", "width") * is_ours}
    if unknown := keywords.keys() - known:
        raise ValueError(f"calibrating a {type(pipe).__name__} takes no {', '.join(sorted(unknown))}")
    asked = pipe.precision if is_ours else "auto"
    precision = asked if bears_int8 else without_int8(pipe.unet, asked)
    network = pipe.network if is_ours and precision == asked else Network(pipe.unet, precision, len(scheduler))
    if is_ours:
        classes, guidance = pipe.classes, pipe.guidance(keywords.get("guidance_scale"))
        shape = pipe.sample_shape_for(keywords.get("height"), keywords.get("width"))
    else:
        classes, shape, guidance = Classes.of_model(pipe.unet.config), sample_shape(pipe.unet.config), None
    labels = keywords.get("class_labels")
    if classes:
        labels = classes.rows_of(classes.in_turn(range(len(classes))) if labels is None else labels)
    elif labels is not None:
        labels = torch.atleast_1d(torch.as_tensor(labels))
        labels = pipe.checked_labels(labels, len(labels)) if is_ours else labels
    device = network.device if network.is_tuned else pipe._execution_device
    batch_size = keywords.get("batch_size", default_batch_size(device, shape, passes=2 if guidance else 1))
    return FunctionHost(network, shape, label_conditions(labels), batch_size, device, guidance)
