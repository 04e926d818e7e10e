"""Restoring the calling program's global state after a command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from crl_lightning.randomness import keeping_random_state


@contextmanager
def keeping_global_state() -> Iterator[None]:
    """Undo what a command and its libraries change for the whole process, however it ends."""
    variables, hooks = dict(os.environ), (sys.excepthook, sys.exit)
    benchmark = torch.backends.cudnn.benchmark
    try:
        with keeping_random_state():
            yield
    finally:
        sys.excepthook, sys.exit = hooks
        torch.backends.cudnn.benchmark = benchmark
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
