"""Deciding a run's pixel range from its data, and noticing later data that does not suit it."""

import logging
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from crl_lightning.data.decoding.decode import Deep, deep_values
from crl_lightning.data.decoding.levels import (
    SIXTEEN_BITS,
    TWELVE_BITS,
    Levels,
    Span,
    extremes,
    value_span,
)
from crl_lightning.data.sources.listing import Items
from crl_lightning.errors import require

log = logging.getLogger(__name__)

_SAMPLED, _SAMPLED_VALUES = 256, 2**14  # items, and the values of each
_SAMPLED_BYTES, _GOLDEN_RATIO = 2**28, (1 + 5**0.5) / 2
_ALWAYS_EIGHT_BITS = (".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp")
_HOT_PIXELS = 1e-4
_TOO_DARK, _TOO_BRIGHT = 1 / 250, 8  # a typical image's brightest value, as a share of the span


def settle_levels(name: str, items: Items, levels: Levels, check: bool) -> tuple[Levels, bool]:
    """Return `levels` with any span that the items need, and whether they need one.

    With `check`, a span that is decided already must suit them. Without it, the `levels`
    are final, as they are when a user gives them or a run resumes.
    """
    if not check and not levels.spans:
        return levels, False
    sample = []
    for each in _sample(items):
        sample.append(each)
        if not check and each.values.dtype != np.uint8:
            break
    if bands := {each.values.shape[2] for each in sample} - {1, 3}:
        log.warning(
            "%s has images of %d bands. Using up to three, as red, green and blue.",
            name,
            max(bands),
        )
    deep = [each for each in sample if each.values.dtype != np.uint8]
    floats = [each for each in deep if each.values.dtype.kind == "f"]
    integers = [each for each in deep if each.values.dtype.kind != "f"]
    whole = None if floats and integers else items.value_extremes()

    def settled(own: list[Deep], span: Span | None, other: Span | None) -> Span | None:
        if own and span is None:  # the same scans are often saved in both kinds of number
            return other if other and _suits(other, own) else _span(own, whole)
        if own and span and check:
            require(
                _suits(span, own),
                f"The run takes {span[0]:g} as black and {span[1]:g} as white, but the images of "
                f"{name} reach about {_peak(own):g}. Give their range as --pixel_range LOW HIGH.",
            )
        return span

    levels = levels._replace(
        integers=settled(integers, levels.integers, levels.floats),
        floats=settled(floats, levels.floats, levels.integers),
    )
    return levels, bool(deep)


def _sample(items: Items) -> Iterator[Deep]:
    """Yield some values of some items, as they are stored. 8-bit files are left out."""
    read = 0
    spread = np.arange(_SAMPLED) * _GOLDEN_RATIO % 1  # however few are taken, they lie far apart
    for index in dict.fromkeys((spread * len(items)).astype(int).tolist()):
        if read > _SAMPLED_BYTES:
            break
        if items.name(index).lower().endswith(_ALWAYS_EIGHT_BITS):
            continue
        with suppress(Exception):  # the scan names each unreadable item
            stored = items.stored(index)
            read += len(stored) if isinstance(stored, bytes) else 0
            if found := deep_values(stored) if isinstance(stored, bytes) else Deep(stored):
                values = np.atleast_3d(found.values)
                pixels = values.reshape(-1, values.shape[2])
                some = pixels[:: 1 + len(pixels) // _SAMPLED_VALUES].copy()
                yield found._replace(values=some[None])


def _span(sample: list[Deep], whole: np.ndarray | None = None) -> Span:
    """Choose a pixel range. `whole` holds the whole source's extremes, if they are known."""
    values = np.concatenate([each.values[..., :3].ravel() for each in sample])
    ends = extremes(values) if whole is None else whole
    assert ends is not None
    declared = [each.white for each in sample if each.white]
    if len(declared) == len(sample) and ends[0] >= 0 and ends[1] <= max(declared):
        return 0.0, float(max(declared))
    span = value_span(ends)
    if span == SIXTEEN_BITS and values.dtype.kind != "f":
        usual = np.quantile(values, 1 - _HOT_PIXELS)
        # Reflectances, and 13 or 14 bits, would be nearly black on the scale of 16 bits.
        if TWELVE_BITS[1] / 16 < usual <= SIXTEEN_BITS[1] / 2:
            return 0.0, max(TWELVE_BITS[1], float(np.ceil(usual)))
    return span


def _peak(sample: list[Deep]) -> float | None:
    """Return the brightest value of a typical image, unless all are blank."""
    ends = (extremes(each.values[..., :3]) for each in sample)
    peaks = [float(pair[1]) for pair in ends if pair is not None and pair[0] < pair[1]]
    return float(np.median(peaks)) if peaks else None


def _suits(span: Span, sample: list[Deep]) -> bool:
    peak, (low, high) = _peak(sample), span
    return peak is None or _TOO_DARK < (peak - low) / (high - low or 1) < _TOO_BRIGHT
