"""What the tests on GPUs share, whether those are real or emulated."""

import sys
import traceback
import warnings
from contextlib import contextmanager

import pytest
import pytorch_lightning as pl
import torch

EMULATED = "fakegpu" in sys.modules


def needs_gpus(count):
    """The marks of a test that needs so many GPUs."""
    lacking = torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(lacking, reason=f"needs {count} GPU(s)")]


@contextmanager
def host_waits():
    """Collects the place in the package of each call that makes the host wait for a GPU's queue."""
    places = []

    def note(message, *_):
        if "called a synchronizing" in str(message):
            frames = traceback.extract_stack()[:-2]
            frame = ([each for each in frames if "crl_lightning" in each.filename] or frames)[-1]
            places.append(f"{frame.filename}:{frame.lineno}")

    before = sys.modules["fakegpu"].counts()["syncs"] if EMULATED else 0
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if EMULATED:  # it also counts the waits that torch does not report
        places += ["unknown"] * (sys.modules["fakegpu"].counts()["syncs"] - before - len(places))


def waits_between(first, last):
    """A callback, and a list to which it adds the `host_waits` between the ends of two steps."""
    watching, waits = host_waits(), []

    def watch(trainer, *_):
        if trainer.global_step == first:
            waits.append(watching.__enter__())
        elif trainer.global_step == last:
            watching.__exit__(None, None, None)

    return pl.callbacks.LambdaCallback(on_train_batch_end=watch), waits
