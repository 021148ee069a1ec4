"""What a fast path does when it fails or gives other results: it says so once, and the plain one runs."""

import logging
import os

from torch import Tensor

logger = logging.getLogger(__name__)

causes: dict[str, str] = {}
"""Why each fast path was given up in this process."""


class Disagreement(Exception):
    """A fast path's result is not the plain one's."""


def is_eager() -> bool:
    """Whether the user has turned CUDA graphs and compiling off."""
    return os.environ.get("DDIM_EXT_EAGER", "").lower() not in ("", "0", "false")


def warn_of(path: str, cause: Exception) -> None:
    if path not in causes:
        logger.warning("Going on without %s: %s", path, first_line(cause))
    causes[path] = first_line(cause)


def first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float(), expected.float()
    return ((found - expected).norm() / expected.norm().clamp(min=1e-12)).item()


def require_agreement(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise Disagreement(f"its result has shape {tuple(found.shape)}, and not {tuple(expected.shape)}")
    if found.is_meta or not expected.isfinite().all():  # there is nothing to judge by
        return
    if not (error := relative_error(found, expected)) <= tolerance:
        raise Disagreement(f"its result is {error:.1%} off the plain one")
