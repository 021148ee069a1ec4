"""A scheduler's options: built from keywords or from another's config, and followed when they are edited."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core.betas import betas_from_alpha_bar
from ddim_ext.core.clipping import Clipping
from ddim_ext.core.families import Family, family_of
from ddim_ext.core.families.ddpm import DDPM
from ddim_ext.schedulers import config as configs
from ddim_ext.schedulers.config import DATA_KEYS, RECORD

_STOCK_SPACINGS = ("leading", "trailing", "linspace")


class ConfiguredScheduler(SchedulerMixin, ConfigMixin):
    """Options that every scheduler of ours takes. All but the last keep their stock names and meanings.

    Args:
        bounded_data: whether the model's data stays within ±`clip_sample_range`, as pixels and actions
            do and latents do not. `from_config` takes it from the checkpoint's `clip_sample`.
        **model: what describes the model: the fields of one family in `ddim_ext.core.families`.
    """

    _compatibles: ClassVar[list[str]] = [member.name for member in KarrasDiffusionSchedulers]
    _format_version: ClassVar[int] = checks.FORMAT_VERSION
    _follows_checkpoints_clipping: ClassVar[bool] = False
    _seen_version: int | None

    def __init__(
        self,
        sampler_options: dict[str, Any],
        *,
        clip_sample: bool = False,
        clip_sample_range: float = 1.0,
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        sample_max_value: float = 1.0,
        bounded_data: bool | None = None,
        **model: Any,
    ) -> None:
        given, kind = locals(), family_of(model)
        if unknown := model.keys() - kind.config_keys():
            names = ", ".join(sorted(unknown))
            raise ValueError(
                f"{type(self).__name__} has no option {names} for the {kind.name} models that prediction_type "
                "and the other options describe"
            )
        family = kind(**model)
        options = family.options | {name: given[name] for name in _keywords(ConfiguredScheduler)} | sampler_options
        if "timestep_spacing" in options and options["timestep_spacing"] is None:
            options["timestep_spacing"] = self._default_spacing(family, options)
        self._family, self._option_names = family, list(options)
        self.register_to_config(**options)
        self.record_origin({})
        self._apply_options(family)

    def _default_spacing(self, family: Family, options: Mapping[str, Any]) -> str:
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any) -> Any:
        """Build from any scheduler's config. Keywords override it, and a misspelt one is an error.

        Another class's config gives what describes the model, and none of that sampler's choices.
        """
        if not isinstance(config, Mapping):
            raise ValueError(f"from_config takes a config such as `pipe.scheduler.config`; got {type(config).__name__}")
        config = configs.as_edited(config)
        record = configs.record_of(config)
        is_own = config.get("_class_name") == cls.__name__
        family, found = (family_of(config), {}) if is_own else configs.model_options(config)
        names = {*family.config_keys(), *_keywords(ConfiguredScheduler), *_keywords(cls)}
        if is_own:
            carried = {*configs.stock_keys(config), *family.pipeline_hints} - names if record else ()
            found = {key: value for key, value in configs.public_items(config).items() if key not in carried}
            found["bounded_data"] = configs.bounded_data(config)
        else:
            if cls._follows_checkpoints_clipping:
                stock = configs.with_stock_defaults(config)
                found |= {
                    "clip_sample": configs.checkpoint_clips(config),
                    "set_alpha_to_one": stock.get("set_alpha_to_one", True),
                }
            if record.get("scheduler") == cls.__name__:
                found |= record.get("options", {})
            elif config == configs.public_items(config):  # written by hand, so every key was chosen
                found |= {key: config[key] for key in (names - {*family.config_keys()}) & config.keys()}
        if options.get("clip_sample") is False and found.get("bounded_data"):
            found["bounded_data"] = None  # so that asking for no clipping gives none
        unused = {key: options.pop(key) for key in options.keys() - names} if return_unused_kwargs else {}
        scheduler = cls(**found | options)
        scheduler.record_origin(config, chose_clipping="clip_sample" in options)
        return (scheduler, unused) if return_unused_kwargs else scheduler

    def record_origin(self, source: Mapping[str, Any], chose_clipping: bool = False) -> None:
        """Add what a swap back to the stock scheduler of `source` needs, and what a swap back to this one does."""
        name, options, family = type(self).__name__, self.options, self._family
        is_indifferent = not (chose_clipping or self._follows_checkpoints_clipping)
        passes_on_clipping = is_indifferent and configs.checkpoint_clips(source)
        stock_keys, choices = configs.stock_keys(source), configs.stock_choices(source)
        source = configs.with_stock_defaults(source)
        carried = {key: source[key] for key in stock_keys if key in source and key not in configs.SAMPLER_KEYS}
        carried = {key: value for key, value in (carried | choices).items() if key not in options}
        hints = family.pipeline_hints if options.get("timestep_spacing") == "auto" else {}

        # A stock scheduler made from our config drops these keys, and takes its own defaults.
        dropped = {key for key in source.get("_use_default_values", ()) if key in carried}
        dropped |= {key for key, value in family.options.items() if value is None} | {"bounded_data"}
        dropped |= {key for key in configs.SAMPLER_KEYS if key in options and options[key] != choices.get(key)}
        if isinstance(family, DDPM) and options.get("timestep_spacing") in _STOCK_SPACINGS:
            dropped.discard("timestep_spacing")  # so that stock DDIM takes the same steps
        if passes_on_clipping:
            dropped.add("clip_sample")  # stock DDPM and DDIM clip by default
        if not isinstance(family, DDPM):
            # Pipelines act on keys such as `use_flow_sigmas` whichever scheduler holds them.
            dropped |= {*options, *hints} - set(stock_keys or options)
        dropped -= {"trained_betas"}

        model_keys = (*family.config_keys(), *DATA_KEYS)
        chosen = {key: value for key, value in options.items() if key not in model_keys}
        record = {"format_version": self._format_version, "scheduler": name, "options": chosen}
        record |= {"stock_keys": stock_keys, "stock_choices": choices} if stock_keys else {}
        record |= {"checkpoint_clips": True} if passes_on_clipping else {}
        bookkeeping = {"_class_name": name, "_use_default_values": sorted(dropped), RECORD: record}
        self.register_to_config(**hints | carried, **bookkeeping)
        self._seen_config = dict(vars(self.config))

    def to_json_string(self) -> str:
        self._follow_edits()
        saved = json.loads(super().to_json_string()) | self.options
        del saved[RECORD]["options"]  # in a file of our own they stand at the top level, where people edit them
        return json.dumps(saved, indent=2, sort_keys=True) + "\n"

    def __len__(self) -> int:
        return self.config.num_train_timesteps

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that build this scheduler."""
        return {name: getattr(self.config, name) for name in self._option_names}

    @property
    def model_options(self) -> dict[str, Any]:
        """The options that describe the model, which every scheduler of ours takes."""
        keys = (*self.family.config_keys(), *DATA_KEYS, "bounded_data")
        return {key: value for key, value in self.options.items() if key in keys}

    @property
    def family(self) -> Family:
        self._follow_edits()
        return self._family

    # Stock reads its config and `alphas_cumprod` at every step, and programs count on that.

    @property
    def alphas_cumprod(self) -> Tensor:
        return self._alphas_cumprod

    @alphas_cumprod.setter
    def alphas_cumprod(self, values: Tensor) -> None:
        if type(self._family) is not DDPM:
            raise ValueError(f"the levels of {self._family.name} models do not come from alphas_cumprod")
        self._alphas_cumprod, self._seen_version = torch.as_tensor(values), -1
        self._follow_edits()

    def _follow_edits(self) -> None:
        if torch.compiler.is_compiling():
            return
        if self._seen_version is not None and self._alphas_version() != self._seen_version:
            self._adopt_alphas_cumprod()
        if vars(self.config) != self._seen_config:
            kind = type(self._family)
            self._apply_options(kind(**{key: getattr(self.config, key) for key in kind.config_keys()}))

    def _alphas_version(self) -> int:
        return 0 if self._alphas_cumprod.is_inference() else self._alphas_cumprod._version

    def _adopt_alphas_cumprod(self) -> None:
        """As `trained_betas`, so that saving and swapping keep the new schedule too."""
        assert isinstance(self._family, DDPM)
        given = self._alphas_cumprod
        if given.is_meta or given.cpu().equal(self._family.alpha_bars.float().to(given.dtype)):  # it was only moved
            self._seen_version = self._alphas_version()
            return
        betas = betas_from_alpha_bar(given.cpu().double()).tolist()
        schedule = {"trained_betas": betas, "num_train_timesteps": len(betas), "rescale_betas_zero_snr": False}
        self.register_to_config(**configs.as_edited(self.config) | schedule)

    def _check_options(self, family: Family) -> None:
        config = self.config
        checks.number("dynamic_thresholding_ratio", config.dynamic_thresholding_ratio, 0, 1)
        checks.number("clip_sample_range", config.clip_sample_range, 0)
        checks.number("sample_max_value", config.sample_max_value, 1)
        checks.flag("clip_sample", config.clip_sample)
        checks.flag("thresholding", config.thresholding)
        checks.one_of("bounded_data", config.bounded_data, (True, False, None))

    def _apply_options(self, family: Family) -> None:
        """Derive everything that follows from the config."""
        self._check_options(family)
        self._family, self._seen_version = family, None
        if isinstance(family, DDPM):
            with torch.inference_mode(False):  # or edits in place would leave no trace
                self.betas = family.betas.float().clone()
                self.alphas, self._alphas_cumprod = 1 - self.betas, family.alpha_bars.float()
            self._seen_version = self._alphas_version()
        self._seen_config = dict(vars(self.config))

    def _clipping(self, guards: bool = False) -> Clipping:
        config = self.config
        if config.thresholding:
            return Clipping(thresholding=(config.dynamic_thresholding_ratio, config.sample_max_value))
        if config.clip_sample:
            return Clipping(bound=float(config.clip_sample_range))
        return Clipping(guard=float(config.clip_sample_range)) if guards and config.bounded_data else Clipping()


def _keywords(scheduler_class: type) -> list[str]:
    parameters = inspect.signature(scheduler_class).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
