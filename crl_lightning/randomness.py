"""The global random number generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


class RandomState:
    """A snapshot of the global generators and of the generator of `device`."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self._host = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._device = device
        if device.type != "cpu":
            self._on_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        """Put the generators back in the saved states."""
        torch.set_rng_state(self._host[0])
        np.random.set_state(self._host[1])
        random.setstate(self._host[2])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextmanager
def keeping_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """Restore the generators after the block, even after an error, unlike Lightning's helper."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


def seed_torch(seed: int, device: torch.device = _CPU) -> None:
    """Seed the generator of one device, where `torch.manual_seed` would seed every GPU's."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def seed_host(for_torch: int, for_numpy: int, for_python: int) -> None:
    """Seed the three global generators of the CPU."""
    seed_torch(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
