"""What identifies a model."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ddim_ext.models.classes import CLASSES_KEY

_FUSED_COPIES = ("to_qkv", "to_kv", "to_added_qkv")  # diffusers adds these, and keeps the layers that they repeat


def model_identity(network: nn.Module, model_options: Mapping[str, Any], **companions: Any) -> dict[str, Any]:
    """All that decides a model's output: its weights, its network's config and its noise schedule.

    `companions` are the other parts of its pipeline, such as an autoencoder or a text encoder.
    """
    schedule = {key: value for key, value in model_options.items() if key != "bounded_data"}  # a solver's concern
    own = {"weights": fingerprint(network), "network_config": network_config(network), "schedule": schedule}
    modules = {name: each for name, each in companions.items() if isinstance(each, nn.Module)}
    return own | {
        name: {f"{name} weights": fingerprint(each), **network_config(each)} for name, each in modules.items()
    }


def fingerprint(network: nn.Module, dtype: torch.dtype = torch.float32) -> str:
    """Identifies the weights, as rounded to `dtype`. `torch.bool` stands for their signs, which rounding keeps."""
    digest = hashlib.sha256()
    for weight in _weights(network):
        rounded = weight.to("cpu", torch.float32).signbit() if dtype == torch.bool else weight.to("cpu", dtype)
        digest.update(rounded.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _weights(network: nn.Module) -> Iterator[Tensor]:
    for name, weight in sorted(network.named_parameters()):
        owner, _, own_name = name.rpartition(".")
        if owner.endswith(_FUSED_COPIES):
            continue
        if weight.is_meta:  # it is offloaded
            with align_module_device(layer := network.get_submodule(owner), "cpu"):
                weight = getattr(layer, own_name)
        yield weight.detach()


def network_config(network: nn.Module) -> dict[str, Any]:
    """The options that differ from their defaults, so that one which a later diffusers adds changes nothing."""
    network = getattr(network, "_orig_mod", network)
    stock = next((each for each in type(network).__mro__ if each.__module__.startswith("diffusers.")), None)
    if stock is None or not hasattr(network, "config"):
        return {}
    defaults = {name: each.default for name, each in inspect.signature(stock).parameters.items()} | {CLASSES_KEY: None}
    given = {key: getattr(network.config, key, default) for key, default in defaults.items()}
    return {key: _as_text(value) for key, value in given.items() if _as_text(value) != _as_text(defaults[key])}


def _as_text(value: Any) -> str:
    """One spelling for a tuple and a list, and for 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=_plain_number), sort_keys=True)


def _plain_number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)
