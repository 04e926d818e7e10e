"""Signals that ask a job to stop. They end it at once, unless it must save first."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_ECHO_SECONDS = 1.0  # a launcher passes on signals that the whole process group got anyway
_ORPHAN_SECONDS = 0.5


class Stopped(SystemExit):
    """Exits with the status that a shell reports for the signal, such as 143 for SIGTERM.

    `step` is the step at which every rank saved a checkpoint, or None if they did not.
    """

    def __init__(self, number: int, step: int | None = None) -> None:
        super().__init__(128 + number)
        self.number, self.step = number, step


@dataclass
class _State:
    number: int = 0
    time: float = 0.0
    deferred: bool = False
    depth: int = 0


_state = _State()


def received() -> int:
    """Return the number of the first signal since `stopping` began, or 0."""
    return _state.number


def ask_to_stop(number: int) -> bool:
    """Ask training, from any thread, to save and stop. Return whether training is running."""
    if _state.deferred and not _state.number:
        _state.number, _state.time = number, time.monotonic()
    return _state.deferred


def _handle(number: int, frame: FrameType | None) -> None:
    repeated = bool(_state.number)
    if not repeated:
        _state.number, _state.time = number, time.monotonic()
    elif time.monotonic() < _state.time + _ECHO_SECONDS:
        return
    if not _state.deferred or (repeated and number == signal.SIGINT):
        raise Stopped(number)


@contextmanager
def stopping(deferred: bool = False) -> Iterator[None]:
    """Within the block, a signal raises `Stopped`. If `deferred`, only a second Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield
        return
    outer, _state.deferred, _state.depth = _state.deferred, deferred, _state.depth + 1
    handled = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, _handle) for number in handled}
    try:
        yield
    except Exception as error:
        if _state.number and not deferred:  # such as an import that the signal cut short
            raise Stopped(_state.number) from error
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _state.deferred, _state.depth = outer, _state.depth - 1
        if not _state.depth:
            _state.number = 0


def follow_parent() -> None:
    """Make a loader's worker ignore signals, and exit only if its parent says so or has gone.

    A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    """
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait(SIGNALS, _ORPHAN_SECONDS)
            if sent and (sent.si_pid, sent.si_signo) == (parent, signal.SIGTERM):
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=exit_with_parent, daemon=True).start()
