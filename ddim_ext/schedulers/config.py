"""What one scheduler's config means to another."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers

from ddim_ext import checks
from ddim_ext.core.families import Family, family_of
from ddim_ext.models.checkpoints import RECORD

# With a family's own keys, these describe the model. Every other stock key is a sampler's taste,
# which stock saving writes out whether or not anyone chose it.
DATA_KEYS = ("thresholding", "dynamic_thresholding_ratio", "sample_max_value", "clip_sample_range")
SAMPLER_KEYS = ("solver_order", "timestep_spacing")


def as_edited(config: Mapping[str, Any]) -> dict[str, Any]:
    """diffusers keeps `config.key = value` as an attribute, apart from the items."""
    attributes = getattr(config, "__dict__", {})
    return {key: attributes.get(key, value) for key, value in config.items()}


def config_of(scheduler: Any) -> dict[str, Any]:
    """Of a diffusers scheduler, of one that only has `betas` as MONAI's do, or of a config itself."""
    config = getattr(scheduler, "config", scheduler)
    if isinstance(config, Mapping):
        return as_edited(config)
    if not hasattr(scheduler, "betas"):
        raise ValueError(f"a scheduler needs a config or betas, and this {type(scheduler).__name__} has neither")
    kind = getattr(scheduler, "prediction_type", "epsilon")
    found = {"trained_betas": scheduler.betas.tolist(), "prediction_type": getattr(kind, "value", kind)}
    bound = max(map(abs, getattr(scheduler, "clip_sample_values", [1.0])))
    return found | {"clip_sample": bool(getattr(scheduler, "clip_sample", False)), "clip_sample_range": bound}


def is_a_students(config: Mapping[str, Any]) -> bool:
    record = record_of(config)
    stands_in = "stand_in" in record and config.get("_class_name", record["stand_in"]) == record["stand_in"]
    return bool((record.get("options", {}) if stands_in else config).get("distilled_steps"))


def public_items(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_")}


def record_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The class and sampler options of the last scheduler of ours that this config passed through."""
    record = config.get(RECORD, {})
    kinds = {"scheduler": str, "options": dict, "stock_keys": list, "stock_choices": dict}
    if not isinstance(record, dict) or not all(
        isinstance(record.get(key, kind()), kind) for key, kind in kinds.items()
    ):
        raise ValueError(f"{RECORD} in the scheduler config is damaged: {str(record)[:80]}")
    if record:
        is_calibration = record.get("scheduler") == "CalibratedScheduler"
        newest = checks.CALIBRATION_FORMAT_VERSION if is_calibration else checks.FORMAT_VERSION
        checks.readable_format("The scheduler config", record.get("format_version"), newest)
    return record


def with_stock_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """An old file leaves out keys that stock has added since. A missing `clip_sample` means no clipping."""
    stock = stock_class(config.get("_class_name"))
    parameters = inspect.signature(stock).parameters.values() if stock else ()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    defaults.pop("clip_sample", None)
    return defaults | dict(config)


def checkpoint_clips(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint asks for clipping. An ODE solver passes that wish on."""
    record = record_of(config)
    is_ours = bool(record) and config.get("_class_name") in (record.get("scheduler"), record.get("stand_in"))
    # Before `bounded_data` was recorded, `train` saved this way, and said nothing of clipping.
    is_from_train = (
        record.get("scheduler") == "ProbabilityFlowScheduler"
        and "stand_in" in record
        and "bounded_data" not in record.get("options", {})
        and config.get("prediction_type") == "epsilon"
    )
    return config.get("clip_sample") is True or (is_ours and record.get("checkpoint_clips", False)) or is_from_train


def bounded_data(config: Mapping[str, Any]) -> bool | None:
    """Whether the model's data stays within `clip_sample_range`, if the config says."""
    record = record_of(config)
    for source in (config, record.get("options", {})):
        if "bounded_data" in source:
            return source["bounded_data"]
    if checkpoint_clips(config):
        return True
    return None if record else config.get("clip_sample")


def model_options(config: Mapping[str, Any]) -> tuple[type[Family], dict[str, Any]]:
    """The family and the options that describe the model, from any scheduler's config."""
    config = with_stock_defaults(as_edited(config))
    family = family_of(config)
    options = {key: config[key] for key in DATA_KEYS if config.get(key) is not None}
    return family, family.options_from(config) | options | {"bounded_data": bounded_data(config)}


def stock_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys of the stock config that this one began as, which a swap back must find again."""
    if record := record_of(config):
        return [key for key in record.get("stock_keys", []) if isinstance(key, str)]
    return sorted(public_items(with_stock_defaults(config)))


def stock_choices(config: Mapping[str, Any]) -> dict[str, Any]:
    """That stock config's values for the keys that our samplers use for their own."""
    source = record.get("stock_choices", {}) if (record := record_of(config)) else with_stock_defaults(config)
    return {key: source[key] for key in SAMPLER_KEYS if key in source}


def stock_class(name: str | None) -> Any:
    """The diffusers scheduler class of this name, or None."""
    return getattr(diffusers, name, None) if isinstance(name, str) and name.endswith("Scheduler") else None
