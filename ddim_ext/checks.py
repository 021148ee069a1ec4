"""Checks on user input, each with a message that names the cause."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

FORMAT_VERSION = 1
CALIBRATION_FORMAT_VERSION = 3
SETTINGS_FORMAT_VERSION = 2
MAX_SIDE = 8192


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < low or (high is not None and value > high):
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {limits}; got {value!r}")


def number(name: str, value: Any, low: float, high: float = float("inf")) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number in [{low:g}, {high:g}]; got {value!r}")


def falling(name: str, values: Sequence[float], low: float, high: float, margin: float = 1e-6) -> None:
    is_inside = all(low - margin * abs(low) <= value <= high + margin * abs(high) for value in values)
    if not values or not is_inside or any(later >= earlier for earlier, later in pairwise(values)):
        raise ValueError(f"{name} must fall strictly, between {high:.5g} and {low:.5g}; got {values}")


def flag(name: str, value: Any) -> None:
    one_of(name, value, (True, False))


def readable_format(what: object, version: Any, newest: int = FORMAT_VERSION) -> None:
    if not str(version).isdecimal():
        raise ValueError(f"{what} has no format version, so it is damaged or not from ddim-ext")
    if int(version) > newest:
        raise ValueError(
            f"{what} has format version {version}, and this ddim-ext reads up to version {newest}; upgrade ddim-ext"
        )
