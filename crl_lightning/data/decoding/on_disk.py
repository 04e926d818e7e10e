"""Allocating features on the device if they fit, else in memory, else in a mapped file."""

import functools
import os
import tempfile

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data.decoding import cache
from crl_lightning.data.processes.parallel import host_memory, local_ranks

MEMORY_SHARE = 0.125  # for one array on all of a node's ranks; a probe holds up to four
_DEVICE_SHARE = 0.25
_host_memory = functools.cache(host_memory)  # which reads several files


def memory_limit() -> float:
    """Return the size in bytes of the largest array that this process keeps in memory."""
    return MEMORY_SHARE * _host_memory() / local_ranks()


def allocate(
    rows: int, width: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return an uninitialised [rows, width] tensor, which is on the CPU unless it fits `device`."""
    size = dtype.itemsize * rows * width
    on_gpu = device is not None and device.type == "cuda"
    if on_gpu and size < _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
        return torch.empty(rows, width, dtype=dtype, device=device)
    if size <= memory_limit():
        return torch.empty(rows, width, dtype=dtype)
    with cache.writing():
        cache.folder().mkdir(0o700, parents=True, exist_ok=True)
        cache.check_room(size)
        # The file has no name, so it goes with the tensor, however the process ends.
        with tempfile.TemporaryFile(dir=cache.folder()) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a bus error
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = np.memmap(file, np.uint8, "w+", shape=(size,))
    return torch.from_numpy(mapped).view(dtype).view(rows, width)
