"""Settings of the whole process that hold while a command runs."""

import ctypes
import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from crl_lightning.errors import UserError

_THREADS_BESIDE_A_GPU = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed blocks meanwhile.

    It otherwise returns each large tensor to the system, and a CPU step spends a fifth of its time
    faulting the same pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # the values that glibc's own tuning reaches once it has seen large blocks
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


@contextmanager
def limiting_threads(accelerator: str) -> Iterator[None]:
    """Keep torch to a few threads meanwhile if a GPU does the work, unless the user chose a number.

    The host's operations are then small. Threads on every core gain nothing on those, and wait for
    one another at length when another job shares the machine.
    """
    before = torch.get_num_threads()
    if accelerator == "cuda" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(before, _THREADS_BESIDE_A_GPU))
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advice on choices that the commands make."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
            # DDP says so of 1 x 1 convolutions in channels-last, whose two layouts are the same.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view")
            yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory. Lower --trainer.chunk_size to pretrain, and otherwise "
            "--batch_size."
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
