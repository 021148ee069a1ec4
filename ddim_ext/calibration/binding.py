"""Binds a calibration to the network that it was fitted to. With another it gives poor images, and no sign of why."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext.core.families import Family
from ddim_ext.models.identity import fingerprint, network_config
from ddim_ext.runtime.staleness import checksums

type Remember = Callable[[Hashable, Callable[[], str]], str]

# Rounded to one of these, float32 weights have the fingerprint of their copy in that precision.
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_FREE_OPTIONS = ("sample_size", "dropout")
_FRAMES_SEARCHED = 8

_fingerprints: weakref.WeakKeyDictionary[nn.Module, tuple[Tensor, dict[Hashable, str]]] = weakref.WeakKeyDictionary()


def network_of(pipe: Any) -> Any:
    return next((each for name in ("unet", "transformer") if (each := getattr(pipe, name, None)) is not None), None)


def binding_to(network: nn.Module | None, family: Family) -> dict[str, Any]:
    """The keywords of `CalibratedScheduler` that name this network."""
    if network is None:
        return {}
    described = {"config": _config(network), "dtype": _dtype(network), "signs": fingerprint(network, torch.bool)}
    return {
        "fingerprints": [fingerprint(network, dtype) for dtype in _HALF_DTYPES],
        "network": described | {"schedule": _schedule(family)},
    }


def require_bound(config: Any, network: nn.Module, remember: Remember | None = None) -> None:
    """`remember(name, find)` spares hashing the same weights twice."""
    if not config.fingerprints:
        return
    remember, fitted = remember or _memory_of(network), config.network or {}

    def own(dtype: torch.dtype) -> str:
        return remember(dtype, partial(fingerprint, network, dtype))

    if not any(own(dtype) in config.fingerprints for dtype in _HALF_DTYPES):
        # Weights that were rounded in two ways agree only in their signs.
        is_recast = fitted and fitted["dtype"] != _dtype(network)
        if not is_recast or own(torch.bool) != fitted["signs"]:
            raise ValueError("this scheduler was calibrated for other weights; run calibrate on this model")
    if fitted and (changed := dict(_config(network).items() ^ fitted["config"].items())):
        raise ValueError(f"this scheduler was calibrated for a network with another {min(changed)}; calibrate again")


def require_same_schedule(config: Any, family: Family) -> None:
    """A calibration's config may be a model's only one, and so be where people correct it."""
    if config.fingerprints and (config.network or {}).get("schedule") not in (None, _schedule(family)):
        raise ValueError("this scheduler was calibrated for another noise schedule or prediction_type; calibrate again")


def _schedule(family: Family) -> str:
    return (
        f"{family.prediction_type}, {family.num_train_timesteps} timesteps, highest sigma {family.noise_sigma_bar:.4g}"
    )


def check_description(network: Any) -> None:
    kinds = {"config": Mapping, "dtype": str, "signs": str}
    if network is not None and not all(isinstance(network[key], kind) for key, kind in kinds.items()):
        raise ValueError(f"its network is {str(network)[:80]}")


def calling_pipeline(scheduler: Any) -> tuple[Any, Any]:
    """The pipeline that is running `scheduler`, if any, and its guidance. diffusers tells a scheduler neither."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or (frame := frame.f_back) is None:
            break
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if hasattr(type(caller), "components") and getattr(caller, "scheduler", None) is scheduler:
            return caller, frame.f_locals.get("guidance_scale")
    return None, None


def _config(network: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in network_config(network).items() if key not in _FREE_OPTIONS and key[0] != "_"}


def _dtype(network: nn.Module) -> str:
    dtypes = {weight.dtype for weight in network.parameters() if weight.is_floating_point()}
    return str(min(dtypes, key=lambda dtype: (dtype.itemsize, str(dtype)), default=None))


def _memory_of(network: nn.Module) -> Remember:
    now = checksums(network)
    if network not in _fingerprints or not _fingerprints[network][0].equal(now):
        _fingerprints[network] = now, {}
    known = _fingerprints[network][1]
    return lambda name, find: known[name] if name in known else known.setdefault(name, find())
