"""What one scheduler's config means to another."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers

from ddim_ext import checks

# Stock schedulers keep a key that starts with an underscore through swaps and saves, and ignore it.
RECORD = "_ddim_ext"

# These describe the network. Every other stock key is a sampler's taste, which stock saving
# writes out whether or not anyone chose it.
MODEL_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
    "prediction_type",
    "variance_type",
    "steps_offset",
    "thresholding",
    "dynamic_thresholding_ratio",
    "sample_max_value",
    "clip_sample_range",
)

# Stock keys that describe a network we cannot sample, with the value at which they are harmless.
_UNSUPPORTED = {"use_flow_sigmas": False, "snr_shift_scale": 1.0, "timestep_type": "discrete"}


def record_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The class and sampler options of the last scheduler of ours that this config passed through."""
    record = config.get(RECORD, {})
    kinds = {"scheduler": str, "options": dict}
    if not isinstance(record, dict) or not all(
        isinstance(record.get(key, kind()), kind) for key, kind in kinds.items()
    ):
        raise ValueError(f"{RECORD} in the scheduler config is damaged: {str(record)[:80]}")
    if record:
        is_calibration = record.get("scheduler") == "CalibratedScheduler"
        newest = checks.CALIBRATION_FORMAT_VERSION if is_calibration else checks.FORMAT_VERSION
        checks.readable_format("The scheduler config", record.get("format_version"), newest)
    return record


def checkpoint_clips(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint asks for clipping. An ODE solver does not clip, but passes the wish on."""
    record = record_of(config)
    passed_on = config.get("_class_name") in (record.get("scheduler"), record.get("stand_in"))
    return config.get("clip_sample") is True or (passed_on and record.get("checkpoint_clips", False))


def inherited_options(config: Mapping[str, Any], extra_keys: tuple[str, ...]) -> dict[str, Any]:
    """The options to take from another class's config: what describes the model, and `extra_keys`."""
    name = config.get("_class_name")
    # An old file leaves out keys that stock has added since. A missing `clip_sample` means no clipping.
    config = _stock_defaults(name) | dict(config) | {"clip_sample": checkpoint_clips(config)}

    if "correct_steps" in config or config.get("prediction_type") == "score":
        scales = {key: config.get(key) for key in ("num_train_timesteps", "sigma_min", "sigma_max")}
        return {"prediction_type": "score", **scales}
    for key, harmless in _UNSUPPORTED.items():
        if config.get(key, harmless) != harmless:
            raise ValueError(f"ddim-ext cannot honour {key}={config[key]!r} in the scheduler config")
    from_a_scheduler = name is not None or "_use_default_values" in config
    has_betas = "beta_schedule" in config or config.get("trained_betas") is not None
    if not has_betas and (from_a_scheduler or config.keys() & {"shift", "sigma_max", "sigma_data"}):
        raise ValueError(
            f"{name or 'The scheduler config'} has no beta schedule: "
            "ddim-ext samples DDPM-style and ScoreSdeVe checkpoints, not flow-matching or EDM ones"
        )
    return {key: config[key] for key in MODEL_KEYS + extra_keys if config.get(key) is not None}


def _stock_defaults(name: str | None) -> dict[str, Any]:
    stock = stock_class(name)
    parameters = inspect.signature(stock).parameters.values() if stock else ()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def stock_class(name: str | None) -> Any:
    """The diffusers scheduler class of this name, or None."""
    return getattr(diffusers, name, None) if isinstance(name, str) and name.endswith("Scheduler") else None
