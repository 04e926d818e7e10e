"""How the loaders' worker processes start. The caller's own default is never changed."""

import gc
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkContext, ForkProcess, SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any

import cloudpickle

from crl_lightning.errors import brief
from crl_lightning.signals import follow_parent

# A spawned worker first spends seconds on importing torch.
_TASKS_PER_WORKER = {"fork": 2, "spawn": 32}


class _ByValue:
    """Unpickles as `value`, with any classes and functions that the user's script defines."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self.value),)


class _ScriptlessProcess(SpawnProcess):
    """A spawned process that does not run the user's script again, so that needs no guard."""

    def __init__(self, target: Any, args: tuple[Any, ...]) -> None:
        # Queues and events can be sent only by multiprocessing's own pickler.
        sent = [
            each if type(each).__module__.startswith("multiprocessing.") else _ByValue(each)
            for each in args
        ]
        super().__init__(target=target, args=sent)

    def start(self) -> None:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _ScriptlessContext(SpawnContext):
    Process = _ScriptlessProcess


class _ForkedProcess(ForkProcess):
    """A forked process that leaves its parent's garbage alone.

    An earlier loader's iterator may be among that, and would try to end its workers from here.
    """

    def start(self) -> None:
        self._collects = gc.isenabled()
        gc.disable()
        try:
            super().start()
        finally:
            self._restore_collection()

    def run(self) -> None:
        gc.freeze()
        self._restore_collection()
        super().run()

    def _restore_collection(self) -> None:
        if self._collects:
            gc.enable()


class _ForkContext(ForkContext):
    Process = _ForkedProcess


def start_method() -> str:
    """Return "fork", which is fast but safe only on Linux, unless the caller chose "spawn"."""
    declined = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not declined else "spawn"


def worthwhile_workers(tasks: int) -> int:
    """Return the most workers that would each save more time on `tasks` than they take to start."""
    return tasks // _TASKS_PER_WORKER[start_method()]


def worker_options(workers: int) -> dict[str, Any]:
    """Return the keywords that give a DataLoader so many workers."""
    context = _ForkContext() if start_method() == "fork" else _ScriptlessContext()
    return {
        "num_workers": workers,
        "multiprocessing_context": context if workers else None,
        "worker_init_fn": _start_worker,
    }


@contextmanager
def reporting_lost_workers() -> Iterator[None]:
    """Explain a worker's death, which torch raises from a signal handler, so at any line."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise ChildProcessError(
            f"{brief(error)}.\nThe usual cause is a lack of memory. Lower --trainer.workers, and "
            "run the same command again."
        ) from error


def _start_worker(worker: int) -> None:
    follow_parent()
    # torch limits its own threads in a worker, but OpenCV would start one for each core.
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)
