"""From the values that a file stores to 8-bit sRGB: bit depths, floats and colour profiles."""

import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms


class Scale(NamedTuple):
    black: float
    white: float


_UNIT, _SIGNED, _BYTE, _WORD = _SCALES = (Scale(0, 1), Scale(-1, 1), Scale(0, 255), Scale(0, 65535))
_OVERSHOOT = 0.25  # of white: resampling and networks leave values a little past each end
_FEW = 0.03


def is_unscaled(image: Image.Image) -> bool:
    """32-bit files do not say where white is. Pillow also opens a 16-bit PGM as one."""
    return image.mode == "F" or (image.mode == "I" and image.format != "PPM")


def common_scale(images: Iterable[tuple[str, np.ndarray]]) -> Scale:
    """The narrowest usual scale that holds all these named images."""
    lowest, highest, bright_share, are_floats = (np.inf, ""), (-np.inf, ""), 0.0, False
    for name, values in images:
        if not np.isfinite(values).all():
            raise ValueError(f"{name} holds values that are NaN or infinite")
        lowest, highest = min(lowest, (float(values.min()), name)), max(highest, (float(values.max()), name))
        bright_share = max(bright_share, int((values > 1 + _OVERSHOOT).sum()) / max(1, int((values != 0).sum())))
        are_floats = are_floats or values.dtype.kind in "fb"
    for scale in _SCALES if are_floats else (_BYTE, _WORD):
        margin = _OVERSHOOT * scale.white
        if scale.black - margin <= lowest[0] and highest[0] <= scale.white + margin:
            may_be_dark = scale.white == 1 or (scale == _BYTE and not are_floats)
            if may_be_dark or (highest[0] >= scale.white / 16 and bright_share > _FEW):
                return scale
            break
    raise ValueError(
        f"the values run from {lowest[0]:.4g} in {lowest[1]} to {highest[0]:.4g} in {highest[1]}, and do not fill "
        "a usual scale; rescale the images to [0, 1], [−1, 1], [0, 255] or [0, 65535]"
    )


def to_8_bit(values: np.ndarray, scale: Scale) -> np.ndarray:
    values = values.astype(np.promote_types(values.dtype, np.float32))
    return ((values - scale.black) * (255 / (scale.white - scale.black))).round().clip(0, 255).astype(np.uint8)


def scale_of(image: Image.Image) -> Scale | None:
    """For an image of more than 8 bits that stands alone. Pillow's own conversion would clip it at 255."""
    if is_unscaled(image):
        return common_scale([("the image", np.asarray(image))])
    return _WORD if image.mode.startswith("I") else None


def adjustment(image: Image.Image, scale: Scale | None) -> str:
    """Names what decides an image's pixels besides its own values. For most it is nothing."""
    if scale is None:
        return "" if _transform_of(image) is None else "profile"
    top = np.asarray(image).max()
    whites = (1, 255) if image.mode == "F" else (255,)
    # The scale that the image's own maximum implies needs no mention.
    implied = Scale(0, next((white for white in whites if top <= white * 1.001), 65535))
    return "" if scale == implied else str(tuple(scale))


def in_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit image with its colour profile applied, and its transparency kept."""
    transform = _transform_of(image)
    if transform is None:
        return image
    base = _base_mode(image)
    converted = transform.apply(image.convert(base)).convert("L" if base == "L" else "RGB")
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def _base_mode(image: Image.Image) -> str:
    return "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1IF" or image.mode in ("L", "LA") else "RGB"


def _transform_of(image: Image.Image) -> Any:
    profile = image.info.get("icc_profile")
    is_usable = isinstance(profile, bytes) and image.mode[0] not in "IF"
    return _transform(profile, _base_mode(image)) if is_usable else None


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> Any:
    """None for a profile that is sRGB already, and for one that a viewer would ignore as damaged."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if abs(change).max() > 1 else None
