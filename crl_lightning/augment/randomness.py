"""Random numbers as a pure function of integer keys, the same on every device.

A view depends on its key alone, so it does not change with the number of workers or ranks.
"""

import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_MANTISSA_BITS = 24


def _high_bits(values: Tensor, shift: int) -> Tensor:
    return (values >> shift) & ((1 << (64 - shift)) - 1)


def derive_keys(keys: Tensor, count: int) -> Tensor:
    """Return the first outputs of SplitMix64 seeded by each key, int64 [..., `count`]."""
    state = keys[..., None] + torch.arange(1, count + 1, device=keys.device) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        state = (state ^ _high_bits(state, shift)) * multiplier
    return state ^ _high_bits(state, 31)


def uniform(keys: Tensor, count: int) -> Tensor:
    """Return float32 numbers in [0, 1) for each key, [..., `count`]."""
    return _high_bits(derive_keys(keys, count), 64 - _MANTISSA_BITS) / 2**_MANTISSA_BITS


def normal(keys: Tensor, count: int) -> Tensor:
    """Return standard normal numbers for each key, [..., `count`]."""
    half_step = 2.0**-_MANTISSA_BITS  # keeps the argument strictly inside (-1, 1)
    return torch.erfinv(2 * uniform(keys, count) - 1 + half_step) * 2**0.5
