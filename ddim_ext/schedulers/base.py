"""The diffusers contract, the noise schedule and the forward process, shared by every scheduler."""

import inspect
import json
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from types import NoneType
from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
from diffusers.utils import BaseOutput
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import grids, process
from ddim_ext.core.process import Level
from ddim_ext.schedulers.config import MODEL_KEYS, RECORD, checkpoint_clips, inherited_options, record_of

Timestep = int | float | Tensor
Row = Sequence[Any]  # of floats, or of tensors that broadcast over the batch

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")

MAX_TRAIN_TIMESTEPS = 100_000
LEARNED_VARIANCES = ("learned", "learned_range")
_VARIANCE_TYPES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", *LEARNED_VARIANCES)


@dataclass
class StepOutput(BaseOutput):
    """The next sample, and the estimate of x₀ that led to it."""

    prev_sample: Tensor
    pred_original_sample: Tensor | None = None

    def __post_init__(self) -> None:
        # What the base class arrives at by inspection, in a tenth of a step's time.
        OrderedDict.__setitem__(self, "prev_sample", self.prev_sample)
        if self.pred_original_sample is not None:
            OrderedDict.__setitem__(self, "pred_original_sample", self.pred_original_sample)


class Table:
    """Float64 coefficients that a step can look up without reading from the device."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.on_host = values.tolist()
        self._placed = values

    def beside(self, sample: Tensor) -> Tensor:
        dtype = process.working_dtype(sample)
        if torch.compiler.is_compiling():
            return self.values.to(dtype).to(sample.device)
        if self._placed.device != sample.device or self._placed.dtype != dtype:
            self._placed = self.values.to(dtype).to(sample.device)
        return self._placed


def host_value(timestep: Timestep) -> float | None:
    """The timestep as a number, where reading it costs no device wait and breaks no graph."""
    if torch.compiler.is_compiling():
        return None
    if not isinstance(timestep, Tensor):
        return timestep
    return timestep.item() if timestep.is_cpu and timestep.numel() == 1 else None


def as_row(rows: Tensor, sample: Tensor) -> Row:
    """Rows gathered from a table, one or one for each sample, as columns that broadcast."""
    if len(rows) not in (1, len(sample)):
        raise ValueError(f"got {len(rows)} timesteps for {len(sample)} samples; give one, or one for each")
    return rows.T.reshape(-1, len(rows), *[1] * (sample.ndim - 1)).unbind()


def combine(weights: Row, tensors: Sequence[Tensor]) -> Tensor:
    """Σ weight · tensor, in one pass over memory for each term."""
    # Multiplying by a Python float first makes a tensor of it, which costs as much as a small batch's pass.
    total = _ZERO.add(tensors[0], alpha=weights[0]) if isinstance(weights[0], float) else tensors[0] * weights[0]
    for weight, tensor in zip(weights[1 : len(tensors)], tensors[1:], strict=True):
        total = total.add_(tensor, alpha=weight) if isinstance(weight, float) else total.addcmul(tensor, weight)
    return total


def remembering(set_timesteps: Callable[..., None]) -> Callable[..., None]:
    """Pipelines ask for the same grid before every batch, and working it out can take longer than a GPU's whole run."""

    @wraps(set_timesteps)
    def call(self: Any, *arguments: Any, **keywords: Any) -> None:
        is_plain = all(type(each) in (int, str, torch.device, NoneType) for each in (*arguments, *keywords.values()))
        request, config, state = vars(self).pop("_remembered", (None, None, {}))
        if is_plain and request == (arguments, keywords) and config is self.config:
            vars(self).update(state)
        else:
            set_timesteps(self, *arguments, **keywords)
            state = dict(vars(self))
        self.timesteps = self.timesteps.clone()  # which its user may edit
        if is_plain:
            self._remembered = (arguments, keywords), self.config, state

    return call


class BaseScheduler(SchedulerMixin, ConfigMixin):
    """Options that every scheduler of ours takes. They keep their stock names and meanings.

    Samples are variance-preserving on the way in and out, because most stock pipelines never call
    `scale_model_input`. `prediction_type="score"` with `sigma_min` and `sigma_max` describes a
    native variance-exploding network in place of the betas.
    """

    order = 1
    init_noise_sigma = 1.0
    _compatibles: ClassVar[list[str]] = [member.name for member in KarrasDiffusionSchedulers]
    _also_inherits: ClassVar[tuple[str, ...]] = ()
    _format_version: ClassVar[int] = checks.FORMAT_VERSION

    def __init__(
        self,
        sampler_options: dict[str, Any],
        *,
        num_train_timesteps: int | None = None,
        beta_start: float = 0.0001,
        beta_end: float = 0.02,
        beta_schedule: str = "linear",
        trained_betas: Sequence[float] | Tensor | None = None,
        rescale_betas_zero_snr: bool = False,
        prediction_type: str = "epsilon",
        variance_type: str = "fixed_small",
        sigma_min: float | None = None,
        sigma_max: float | None = None,
        steps_offset: int = 0,
        clip_sample: bool = False,
        clip_sample_range: float = 1.0,
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        sample_max_value: float = 1.0,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ValueError(f"{type(self).__name__} has no option {', '.join(unknown)}")
        if trained_betas is not None:
            try:
                trained_betas = torch.as_tensor(trained_betas, dtype=torch.float64).flatten().tolist()
            except (TypeError, ValueError) as error:
                raise ValueError(f"trained_betas must be a list of numbers; got {str(trained_betas)[:40]}") from error
        if num_train_timesteps is None:
            num_train_timesteps = 1000 if trained_betas is None else len(trained_betas)
        given = locals()
        options = {name: given[name] for name in _keywords(BaseScheduler)} | sampler_options
        self.register_to_config(**options, **self._bookkeeping(options))
        self._check_options()

        self.sigma_bars = self._build_schedule()
        self.levels = Level.from_sigma_bar(self.sigma_bars)
        self.num_inference_steps: int | None = None
        self.timesteps = self._labels(torch.arange(num_train_timesteps).flip(0))

    def _bookkeeping(self, options: dict[str, Any]) -> dict[str, Any]:
        name = type(self).__name__
        chosen = {key: value for key, value in options.items() if key not in MODEL_KEYS}
        # A stock scheduler made from our config drops these keys, whose values mean nothing to it.
        private = ["solver_order"]
        if options.get("timestep_spacing") not in grids.STOCK_SPACINGS:
            private.append("timestep_spacing")
        record = {"format_version": self._format_version, "scheduler": name, "options": chosen}
        return {"_class_name": name, "_use_default_values": private, RECORD: record}

    def _check_options(self) -> None:
        config = self.config
        checks.whole_number("num_train_timesteps", config.num_train_timesteps, 1, MAX_TRAIN_TIMESTEPS)
        checks.whole_number("steps_offset", config.steps_offset, 0)
        checks.one_of("beta_schedule", config.beta_schedule, process.BETA_SCHEDULES)
        checks.one_of("prediction_type", config.prediction_type, process.PREDICTION_TYPES)
        checks.one_of("variance_type", config.variance_type, _VARIANCE_TYPES)
        for name in ("beta_start", "beta_end", "dynamic_thresholding_ratio"):
            checks.number(name, config[name], 0, 1)
        for name in ("rescale_betas_zero_snr", "clip_sample", "thresholding"):
            checks.flag(name, config[name])
        checks.number("clip_sample_range", config.clip_sample_range, 0)
        checks.number("sample_max_value", config.sample_max_value, 1)
        if "timestep_spacing" in config:
            checks.one_of("timestep_spacing", config.timestep_spacing, grids.SPACINGS)

    def _build_schedule(self) -> Tensor:
        """Set stock's `betas`, `alphas` and `alphas_cumprod`, and return σ̄ at every timestep."""
        config, count = self.config, self.config.num_train_timesteps
        if self.is_variance_exploding:
            checks.number("sigma_min", config.sigma_min, 1e-8)
            checks.number("sigma_max", config.sigma_max, config.sigma_min * 1.001)
            ends = math.log10(config.sigma_min), math.log10(config.sigma_max)
            betas = process.betas_from_alpha_bar(1 / (1 + torch.logspace(*ends, count, dtype=torch.float64) ** 2))
        elif config.trained_betas is None:
            betas = process.named_betas(config.beta_schedule, count, config.beta_start, config.beta_end)
        else:
            betas = torch.tensor(config.trained_betas, dtype=torch.float32)
        if len(betas) != count:
            raise ValueError(f"trained_betas has {len(betas)} entries, but num_train_timesteps is {count}")
        if config.rescale_betas_zero_snr:
            betas = process.with_zero_terminal_snr(betas)
        if not (betas[0] > 0 and (betas >= 0).all() and (betas[:-1] < 1).all() and betas[-1] <= 1):
            raise ValueError("betas must lie between 0 and 1, and the first must be above 0")

        self.betas = betas.float()
        self.alphas = 1 - self.betas
        # Rounded as stock rounds it, since that is what the network was trained on.
        alpha_bar = torch.cumprod(1 - betas, dim=0).double()
        alpha_bar = alpha_bar.where((alpha_bar > 0) & (alpha_bar < 1), torch.cumprod(1 - betas.double(), dim=0))
        self.alphas_cumprod = alpha_bar.float()
        if alpha_bar[-1] == 0 and config.prediction_type == "epsilon":
            raise ValueError(
                "zero terminal SNR needs prediction_type 'v_prediction' or 'sample': "
                "at pure noise, an epsilon prediction says nothing about the image"
            )
        return Level.from_alpha_bar(alpha_bar).sigma_bar

    @classmethod
    def from_config(cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any) -> Any:
        """Build from any scheduler's config. Keywords override it, and a misspelt one is an error.

        Another class's config gives what describes the model, and none of that sampler's choices.
        """
        if not isinstance(config, Mapping):
            raise ValueError(f"from_config takes a config such as `pipe.scheduler.config`; got {type(config).__name__}")
        names = {*_keywords(BaseScheduler), *_keywords(cls)}
        record = record_of(config)
        if config.get("_class_name") == cls.__name__:
            found = {key: value for key, value in config.items() if not key.startswith("_")}
        else:
            found = inherited_options(config, cls._also_inherits)
            if record.get("scheduler") == cls.__name__:
                found |= record.get("options", {})
            elif not any(key.startswith("_") for key in config):  # written by hand, so every key was chosen
                found |= {key: config[key] for key in names & config.keys()}
        unused = {key: options.pop(key) for key in options.keys() - names} if return_unused_kwargs else {}
        scheduler = cls(**found | options)
        if checkpoint_clips(config) and "clip_sample" not in (*cls._also_inherits, *options):
            # Stock DDPM and DDIM clip by default, so they get their default back.
            private = [*scheduler.config["_use_default_values"], "clip_sample"]
            marked = scheduler.config[RECORD] | {"checkpoint_clips": True}
            scheduler.register_to_config(_use_default_values=private, **{RECORD: marked})
        return (scheduler, unused) if return_unused_kwargs else scheduler

    def to_json_string(self) -> str:
        # In a file of our own the options stand at the top level, where people edit them.
        saved = json.loads(super().to_json_string())
        del saved[RECORD]["options"]
        return json.dumps(saved, indent=2, sort_keys=True) + "\n"

    def __len__(self) -> int:
        return self.config.num_train_timesteps

    @property
    def is_variance_exploding(self) -> bool:
        """Whether the network is a native score model: it takes x̄ and σ̄, and makes images in [0, 1]."""
        return self.config.prediction_type == "score"

    @property
    def model_options(self) -> dict[str, Any]:
        """The options that every scheduler of ours shares."""
        return {name: self.config[name] for name in _keywords(BaseScheduler)}

    @property
    def distilled_steps(self) -> int | None:
        """For a student, which follows no ODE, the step count that it was trained for."""
        return None

    @property
    def default_steps(self) -> int | None:
        """The step count that this scheduler was made for, if there is one."""
        return self.distilled_steps

    def _labels(self, grid: Tensor) -> Tensor:
        """What the network is told at these timesteps."""
        return grids.sigma_bars_at(grid, self.sigma_bars).float() if self.is_variance_exploding else grid

    def _choose_grid(self, count: int | None, timesteps: Sequence[float] | Tensor | None) -> Tensor:
        total = len(self)
        if timesteps is None:
            checks.whole_number("num_inference_steps", count, 1, total)
            assert count is not None
            return grids.spaced_timesteps(
                self.config.timestep_spacing, count, self.sigma_bars, self.config.steps_offset
            )
        grid = torch.as_tensor(timesteps, dtype=torch.float64, device="cpu")
        if grid.ndim != 1 or not len(grid) or not ((grid >= 0) & (grid <= total - 1)).all() or (grid.diff() >= 0).any():
            raise ValueError(f"timesteps must fall strictly, between {total - 1} and 0; got {grid.tolist()}")
        if count is not None and count != len(grid):
            raise ValueError(f"num_inference_steps is {count}, but the grid given has {len(grid)} entries")
        return grid if grid.frac().any() else grid.long()

    def level_at(self, timesteps: Timestep) -> Level:
        """α and σ, in float64, at the timesteps that the network is told. Timestep −1 is the clean image."""
        steps = torch.as_tensor(timesteps).cpu()
        if self.is_variance_exploding:
            return Level.from_sigma_bar(steps.double())
        if not ((steps >= -1) & (steps <= len(self) - 1)).all():
            raise ValueError(f"timesteps must lie between 0 and {len(self) - 1}; got {steps.tolist()}")
        return Level.from_sigma_bar(grids.sigma_bars_at(steps, self.sigma_bars).where(steps >= 0, 0))

    def scale_model_input(self, sample: Tensor, timestep: Timestep | None = None) -> Tensor:
        if not self.is_variance_exploding:
            return sample
        return (sample * (1 + process.per_sample(torch.as_tensor(timestep), sample) ** 2).sqrt()).to(sample.dtype)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        """x_t = α_t x₀ + σ_t ε."""
        level = self.level_at(timesteps).like(original_samples)
        return process.diffuse(original_samples, noise, level).to(original_samples.dtype)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Timestep) -> Tensor:
        """v = α_t ε − σ_t x₀."""
        return process.velocity(sample, noise, self.level_at(timesteps).like(sample)).to(sample.dtype)

    def estimate_clean(self, model_output: Tensor, timesteps: Timestep, sample: Tensor) -> Tensor:
        """The x̂₀ that a model output stands for, clipped as configured."""
        weights = process.clean_weights(self.config.prediction_type, self.level_at(timesteps))
        return self._estimate_clean([process.per_sample(each, sample) for each in weights], sample, model_output)[1]

    def _estimate_clean(self, weights: Row, sample: Tensor, model_output: Tensor) -> tuple[Tensor, Tensor]:
        """The sample in working precision, and x̂₀ clipped as configured."""
        if model_output.shape != sample.shape:
            if model_output.shape != (len(sample), 2 * sample.shape[1], *sample.shape[2:]):
                raise ValueError(
                    f"a model output of shape {tuple(model_output.shape)} cannot step {tuple(sample.shape)}"
                )
            model_output = model_output[:, : sample.shape[1]]
        if sample.dtype.itemsize < 4:
            sample = sample.float()
        clean = combine(weights, (sample, model_output))
        config = self.config
        if config.thresholding:
            clean = process.threshold_dynamically(clean, config.dynamic_thresholding_ratio, config.sample_max_value)
        elif config.clip_sample:
            clean = clean.clamp(-config.clip_sample_range, config.clip_sample_range)
        return sample, clean

    @staticmethod
    def _output(state: Tensor, clean: Tensor, dtype: torch.dtype, return_dict: bool) -> Any:
        if state.dtype != dtype:
            state, clean = state.to(dtype), clean.to(dtype)
        return StepOutput(state, clean) if return_dict else (state, clean)


def _keywords(scheduler_class: type) -> list[str]:
    parameters = inspect.signature(scheduler_class).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
