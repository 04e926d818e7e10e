"""Embedded colour profiles, such as Display P3, Adobe RGB or a printer's CMYK."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import Image, ImageCms

Conversion = Callable[[np.ndarray], np.ndarray]
_SAME_LEVELS = 2  # the many versions of the sRGB profile differ by about this much
_TOP, _BLOCK_PIXELS = 2**16 - 1, 2**13


@lru_cache(maxsize=64)
def srgb_conversion(profile: bytes | None, mode: str) -> Conversion | None:
    """Return the function that converts uint8 [H, W, C] to sRGB, or None if none is needed.

    A profile that is damaged, or is for other channels, is ignored, as it is by viewers.
    """
    if not profile or mode not in ("RGB", "CMYK"):
        return None
    try:
        source, srgb = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB")
    except ImageCms.PyCMSError, TypeError:
        return None

    def exact(pixels: np.ndarray) -> np.ndarray:
        return np.array(transform.apply(Image.frombytes(mode, pixels.shape[1::-1], pixels.data)))

    if mode == "CMYK":
        return exact
    colors = np.ascontiguousarray(np.indices((16, 16, 16), np.uint8).reshape(3, 1, -1).T) * 17
    shown = exact(colors).astype(int)
    if np.abs(shown - colors).max() <= _SAME_LEVELS:
        return None
    # Cameras' and screens' profiles are a curve and a matrix, which tables apply in a third of the
    # time. They are used where they agree with LittleCMS.
    with suppress(struct.error, LookupError, TypeError, ValueError):
        matrix = np.linalg.solve(_primaries(srgb), _primaries(source.profile))
        quick = partial(_through_matrix, _linear_levels(profile), matrix)
        if np.abs(shown - quick(colors)).max() <= _SAME_LEVELS:
            return quick
    return exact


def _primaries(profile: Any) -> np.ndarray:
    return np.array(
        [profile.red_colorant[0], profile.green_colorant[0], profile.blue_colorant[0]]
    ).T


def _linear_levels(profile: bytes) -> np.ndarray:
    """Return the 16-bit intensity of each 8-bit level, by the red curve."""
    (start,) = struct.unpack_from(">I", profile, profile.index(b"rTRC", 132) + 4)
    kind, count = struct.unpack_from(">4s4xI", profile, start)
    levels = np.linspace(0, 1, 256)
    if kind == b"curv":
        table = np.frombuffer(profile, ">u2", count, start + 12)
        points = np.linspace(0, 1, count)
        linear = (
            levels ** (table[0] / 256) if count == 1 else np.interp(levels, points, table / _TOP)
        )
    else:  # a power, perhaps with a straight start
        numbers = np.frombuffer(profile, ">i4", {0: 1, 3: 5}[count >> 16], start + 12) / 2**16
        power, scale, offset, slope, knee = (*numbers, 1, 0, 0, 0)[:5]
        linear = np.where(levels < knee, slope * levels, np.abs(scale * levels + offset) ** power)
    return np.round(linear.clip(0, 1) * _TOP).astype(np.uint16)


@lru_cache
def _srgb_levels() -> np.ndarray:
    """Return the 8-bit level of each 16-bit intensity."""
    linear = np.linspace(0, 1, _TOP + 1)
    levels = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.round(255 * levels).astype(np.uint8)


def _through_matrix(linear: np.ndarray, matrix: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    import cv2  # slow to import, and seldom needed

    shown, rows = np.empty_like(pixels), max(1, _BLOCK_PIXELS // pixels.shape[1])
    for top in range(0, len(pixels), rows):
        mixed: np.ndarray = cv2.transform(cv2.LUT(pixels[top : top + rows], linear), matrix)
        _srgb_levels().take(mixed, out=shown[top : top + rows], mode="wrap")
    return shown
