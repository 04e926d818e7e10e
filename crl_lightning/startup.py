"""Faster imports: Python's garbage collector would spend seconds scanning the libraries."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(for_good: bool = False) -> Iterator[None]:
    """Pause the garbage collector within the block.

    With `for_good`, the collector never scans what was imported, which also speeds up the exit. Use
    that only in a process that this package owns.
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
    """Hide Triton's report at exit, which lists the frozen objects as leaks."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
