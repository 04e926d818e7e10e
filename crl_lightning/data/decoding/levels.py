"""Converting arrays of any numeric type and number of bands to 8-bit RGB."""

from typing import NamedTuple

import numpy as np

Span = tuple[float, float]  # the values that mean black and white
EIGHT_BITS, TWELVE_BITS, SIXTEEN_BITS = (0.0, 255.0), (0.0, 4095.0), (0.0, 65535.0)
_INTEGER_TOPS, _FLOAT_TOPS = (1, 255, 4095, 65535), (1, 255, 65535)
_OVERSHOOT = 0.3  # resampling and wide gamuts leave floats outside their range
_FILLED = 0.25
_BLOCK_BYTES = 2**26


class Levels(NamedTuple):
    """The pixel ranges by which a run converts stored values. Runs of 0.5.0 have None instead.

    The span of `integers`, and that of `floats`, is None until such values are met; 8-bit images
    need none. `tiff_alpha` says whether a band that a TIFF declares as alpha is so.
    """

    integers: Span | None = None
    floats: Span | None = None
    tiff_alpha: bool = True

    @property
    def spans(self) -> list[Span]:
        """The distinct pixel ranges, with the range of integers first."""
        return list(dict.fromkeys(filter(None, (self.integers, self.floats))))

    def span_of(self, values: np.ndarray) -> Span | None:
        """Return the span for values of this type."""
        if values.dtype == np.uint8:
            return EIGHT_BITS
        own = self.floats if values.dtype.kind == "f" else self.integers
        return own or self.integers or self.floats


UNDECIDED = Levels()


def extremes(values: np.ndarray) -> np.ndarray | None:
    """Return the least and greatest finite value, or None for uint8, whose range is known."""
    if values.dtype == np.uint8:
        return None
    ends = []
    for block in np.array_split(values, min(len(values), 1 + values.nbytes // _BLOCK_BYTES)):
        finite = block[np.isfinite(block)]
        ends += [finite.min(), finite.max()] if finite.size else []
    return np.array([min(ends, default=0), max(ends, default=0)], values.dtype)


def value_span(values: np.ndarray) -> Span:
    """Return the values for black and white: a usual range if one fits, else the extremes."""
    ends = extremes(values)
    if ends is None:
        return EIGHT_BITS
    low, high = map(float, ends)
    floating = values.dtype.kind == "f"
    for top in _FLOAT_TOPS if floating else _INTEGER_TOPS:
        slack = floating * (_OVERSHOOT if top == 1 else top * _OVERSHOOT / 3)
        filled = not floating or top == 1 or high >= top * _FILLED
        if low >= -slack and high <= top + slack and filled:
            return 0.0, float(top)
    return low, high


def to_rgb(values: np.ndarray, span: Span, alpha: bool = False) -> np.ndarray:
    """Convert [H, W] or [H, W, C] to uint8 [H, W, 3]: one band as grey, else the first three.

    With `alpha`, a second or fourth band that comes last lays the others over white.
    """
    values = np.atleast_3d(values)
    if alpha and values.shape[2] in (2, 4):
        opacity = _to_eight_bits(values[..., -1:], span).astype(np.uint16)
        shade = 255 - _to_eight_bits(values[..., :-1], span)
        values = (255 - (shade * opacity + 127) // 255).astype(np.uint8)
    else:
        values = _to_eight_bits(values[..., :3], span)
    if values.shape[2] == 2:
        return np.pad(values, [(0, 0), (0, 0), (0, 1)])
    return values.repeat(3, axis=2) if values.shape[2] == 1 else np.ascontiguousarray(values)


def _to_eight_bits(values: np.ndarray, span: Span) -> np.ndarray:
    if span == EIGHT_BITS and values.dtype == np.uint8:
        return values
    low, high = span
    scaled = np.subtract(values, low, dtype=np.result_type(values, np.float32))
    scaled *= 255 / (high - low or 1)
    np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled)
    return scaled.astype(np.uint8)
