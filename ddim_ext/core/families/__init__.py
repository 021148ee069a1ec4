"""The families of models. Each is one module, whose `FAMILY` is a subclass of `base.Family`."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ddim_ext.core.families.base import Family

# The first that describes a config takes it, and DDPM takes the rest.
_MODULES = [
    "flow",
    "edm",
    "score",
    "ddpm",
]
FAMILIES: list[type[Family]] = [import_module(f"{__name__}.{name}").FAMILY for name in _MODULES]


def family_of(config: Mapping[str, Any]) -> type[Family]:
    return next(family for family in FAMILIES if family.describes(config))
