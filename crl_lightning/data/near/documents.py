"""Finding documents that share most of their text, by MinHash (Broder, 1997)."""

import numpy as np

from crl_lightning.data.splitting.record import SIGNATURE_BYTES
from crl_lightning.data.splitting.units import copies

_PHRASE = 16  # bytes, or about three words; unlike words, they need no spaces between them
_SAMPLED = 512  # of a document's phrases
_SHARED = 0.7  # of the phrases in either
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.cumprod(np.full(SIGNATURE_BYTES, _MIXER))[:, None]


def signature(content: bytes) -> np.ndarray:
    """Return int8 [48]. Two agree in about the share of their phrases that both texts have."""
    if len(content) < _PHRASE:
        return np.zeros(SIGNATURE_BYTES, np.int8)
    halves = np.ndarray(len(content) - 7, "<u8", content, strides=[1]).copy()  # one at every byte
    phrases = np.sort(_mixed(_mixed(halves[:-8]) + halves[8:]))
    phrases = phrases[np.append(True, phrases[1:] != phrases[:-1])][:_SAMPLED]
    least = (_MULTIPLIERS * _mixed(phrases)).min(axis=1)
    return (least >> 24).astype(np.int8)


def _mixed(values: np.ndarray) -> np.ndarray:
    for shift in (32, 29):
        values = values ^ values >> shift
        values *= _MIXER
    return values


def pairs(signed: np.ndarray, asking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs [2, E] of copies with an entry among those `asking`, and their differences."""
    # Only those that agree in a band of four bytes are compared.
    bands = np.ascontiguousarray(signed).view("<i4").T
    proposed = np.unique(np.sort(np.concatenate([*map(copies, bands)], axis=1), axis=0), axis=1)
    differences = np.not_equal(*signed[proposed]).mean(axis=1)
    alike = (differences <= 1 - _SHARED) & asking[proposed].any(axis=0)
    return proposed[:, alike], differences[alike]
