"""Keeping Python's garbage collector off the libraries, which it would scan for seconds."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(for_good: bool = False) -> Iterator[None]:
    """Pause the collector meanwhile.

    A process of our own keeps it off what was imported `for_good`, which speeds up its exit too.
    """
    if for_good:
        atexit.register(_close_stderr)  # before the libraries' own handlers, so that it runs last
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_on:
            gc.enable()


def _close_stderr() -> None:
    """Triton lists the objects that were never collected as leaks, after Python has ended."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
