"""The ranks that torchrun or Slurm started, which wait for a slow rank but not for a dead one.

A collective operation cannot tell the two apart, so the ranks send heartbeats and wait for each
other through torch's key-value store.
"""

import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist

from crl_lightning import _compat, signals
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import UserError, brief
from crl_lightning.signals import Stopped

BEAT_SECONDS = 1.0
SILENT_BEATS = 60  # counted in beats, not in seconds, so that a suspended job survives
_GRACE_SECONDS = 5  # for the main thread to notice a failure itself, and close its logs
_SAVING_BEATS = 60  # for the ranks to finish a step and save, once their launcher is gone
_POLL_SECONDS = 0.05
_FAILURE = "failure"
_HOW_TO_RESUME = "Run the same command again to resume from the last checkpoint."


class _Failure(NamedTuple):
    """Why the job ends, and with which exit status."""

    status: int
    message: str

    @property
    def error(self) -> BaseException:
        if self.status > 128:
            return Stopped(self.status - 128)
        return UserError(self.message) if self.status == 2 else ChildProcessError(self.message)


_STORE_LOST = _Failure(1, f"The first node has ended, or cannot be reached. {_HOW_TO_RESUME}")


class ProcessGroup:
    """Ends this process when another rank fails. Every rank must create one.

    One thread sends heartbeats through the store. Calls to the store hang when a link is cut, so a
    second thread, which never uses the store, enforces the time limit.
    """

    def __init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        prefix = gather_objects(secrets.token_hex(8))[0]  # the store can outlive an attempt
        # A separate connection is needed, since torch blocks its own while it waits for a key.
        self._store = dist.PrefixStore(prefix, _compat.default_store().clone())
        self._meetings, self._unanswered = 0, 0
        self._failure: _Failure | None = None
        self._parted, self._left = threading.Event(), threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Within the block, the failure of any rank ends this process too."""
        self._heartbeat.start()
        threading.Thread(target=self._enforce_failure, args=[os.getppid()], daemon=True).start()
        try:
            yield
            self._leave()
        except BaseException as error:
            if isinstance(error, Stopped) and error.step is not None:
                if self._failure is None:
                    self._leave()  # or the launcher might kill rank 0 as it closes the logs
            elif isinstance(error, RuntimeError) and (other := self._cause_of(error)):
                raise other.error from error
            else:
                self._report(_status(error), f"Rank {self.rank} has ended: {_cause(error)}.")
            raise
        finally:
            self._parted.set()
            self._heartbeat.join(_GRACE_SECONDS)
            self._left.set()

    def meet(self) -> None:
        """Wait until every rank has called this, without a time limit unless one fails."""
        self._meetings += 1
        name = f"meeting-{self._meetings}"
        arriving = 1
        while not (failure := self._ask()):
            with suppress(dist.DistError):
                if self._store.add(name, arriving) == self.ranks:
                    return
            arriving = 0
            time.sleep(_POLL_SECONDS)
        raise failure.error

    def _leave(self) -> None:
        self.meet()
        self._parted.set()
        self._heartbeat.join()
        # Rank 0 may be the store's host, so it goes last.
        with suppress(dist.DistError):
            gone, deadline = self._store.add("gone", 1), time.monotonic() + _GRACE_SECONDS
            while not self.rank and gone < self.ranks and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                gone = self._store.add("gone", 0)

    def _cause_of(self, error: RuntimeError) -> _Failure | None:
        """Return the failure of another rank, if `error` is that of a collective that lost it."""
        if not self._ask() and (isinstance(error, dist.DistError) or "gloo" in str(error)):
            self._report(1, f"Rank {self.rank} has lost its link to another rank. {_HOW_TO_RESUME}")
        return self._failure

    def _report(self, status: int, message: str) -> None:
        if self._failure is None:
            self._failure = _Failure(status, message)
            with suppress(dist.DistError):
                self._store.compare_set(_FAILURE, "", f"{status} {message}")

    def _ask(self) -> _Failure | None:
        """Return the first failure that any rank has reported."""
        try:
            if self._failure is None and self._store.check([_FAILURE]):
                status, _, message = self._store.get(_FAILURE).decode().partition(" ")
                self._failure = _Failure(int(status), message)
        except dist.DistError:
            self._failure = _STORE_LOST
        return self._failure

    def _beat(self) -> None:
        neighbor, heard, silence = (self.rank + 1) % self.ranks, 0, 0
        while not self._ask():
            with suppress(dist.DistError):
                self._store.add(f"beats-{self.rank}", 1)
                beats = self._store.add(f"beats-{neighbor}", 0)
                heard, silence, self._unanswered = beats, silence + 1 if beats == heard else 0, 0
            if silence > SILENT_BEATS:
                self._report(1, f"Rank {neighbor} has stopped answering. {_HOW_TO_RESUME}")
            if self._parted.wait(BEAT_SECONDS):
                return

    def _enforce_failure(self, launcher: int) -> None:
        """End the process after a failure, unless the main thread ends it first."""
        while self._failure is None and self._unanswered <= SILENT_BEATS:
            if os.getppid() != launcher:
                signals.ask_to_stop(signal.SIGHUP)
            self._unanswered += 1
            if self._left.wait(BEAT_SECONDS):
                return
        # If only torchrun and its store have ended, the ranks can still save a checkpoint.
        saving = self._failure is _STORE_LOST and signals.ask_to_stop(signal.SIGHUP)
        if not self._left.wait(_SAVING_BEATS * BEAT_SECONDS if saving else _GRACE_SECONDS):
            failure = self._failure or _STORE_LOST
            with suppress(OSError):
                print(f"crl: {failure.message}", file=sys.stderr, flush=True)
            os._exit(failure.status)  # the main thread is in a collective that will never return


def _status(error: BaseException) -> int:
    if isinstance(error, Stopped):
        return 128 + error.number
    return 2 if isinstance(error, UserError) else 1


def _cause(error: BaseException) -> str:
    return f"it got signal {error.number}" if isinstance(error, Stopped) else brief(error)
