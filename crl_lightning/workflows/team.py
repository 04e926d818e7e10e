"""The ranks that torchrun or Slurm started: they wait for a slow one, and not for a dead one.

A collective cannot tell the two apart, so they meet and watch each other through torch's store.
"""

import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from crl_lightning.distributed import gather_objects
from crl_lightning.errors import UserError, brief
from crl_lightning.signals import Stopped

BEAT_SECONDS = 1.0
SILENT_BEATS = 60  # counted, not timed, so that a job can be suspended
_GRACE_SECONDS = 5  # for the main thread to notice a failure itself, and close its logs
_POLL_SECONDS = 0.05
_FAILURE = "failure"


class Team:
    """Every rank of the process group must make one."""

    def __init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        prefix = gather_objects(secrets.token_hex(8))[0]  # the store can outlive an attempt
        store = dist.distributed_c10d._get_default_store()
        # A connection of its own, as torch blocks the usual one while it waits for a key.
        self._store = dist.PrefixStore(prefix, store.clone())
        self._meetings, self._parted = 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Meanwhile, the failure of any rank ends this process too."""
        self._watcher.start()
        try:
            yield
            self._leave()
        except BaseException as error:
            if isinstance(error, Stopped) and error.step is not None:
                self._leave()  # or the launcher might kill rank 0 as it closes the logs
            elif (other := self._failure()) and isinstance(error, RuntimeError):
                raise _ending(*other) from error  # a collective that lost its peer
            else:
                self._report(_status(error), f"Rank {self.rank} has ended: {_cause(error)}.")
            raise
        finally:
            self._parted.set()
            self._watcher.join()

    def meet(self) -> None:
        """Wait for the other ranks, for as long as they live."""
        self._meetings += 1
        name = f"meeting-{self._meetings}"
        arriving = 1
        while not (failure := self._failure()):
            with suppress(dist.DistError):
                if self._store.add(name, arriving) == self.ranks:
                    return
            arriving = 0
            time.sleep(_POLL_SECONDS)
        raise _ending(*failure)

    def _leave(self) -> None:
        self.meet()
        self._parted.set()
        self._watcher.join()
        # Rank 0 may be the store's host, so it goes last.
        with suppress(dist.DistError):
            gone, deadline = self._store.add("gone", 1), time.monotonic() + _GRACE_SECONDS
            while not self.rank and gone < self.ranks and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                gone = self._store.add("gone", 0)

    def _report(self, status: int, message: str) -> None:
        with suppress(dist.DistError):
            self._store.compare_set(_FAILURE, "", f"{status} {message}")

    def _failure(self) -> tuple[int, str] | None:
        try:
            if not self._store.check([_FAILURE]):
                return None
            status, _, message = self._store.get(_FAILURE).decode().partition(" ")
        except dist.DistError:
            return 1, "The first node has ended, or cannot be reached."
        return int(status), message

    def _watch(self) -> None:
        neighbor, heard, silence = (self.rank + 1) % self.ranks, 0, 0
        while not (failure := self._failure()):
            with suppress(dist.DistError):
                self._store.add(f"beats-{self.rank}", 1)
                beats = self._store.add(f"beats-{neighbor}", 0)
                heard, silence = beats, silence + 1 if beats == heard else 0
            if silence > SILENT_BEATS:
                self._report(1, f"Rank {neighbor} has stopped answering.")
            if self._parted.wait(BEAT_SECONDS):
                return
        if not self._parted.wait(_GRACE_SECONDS):
            print(f"crl: {failure[1]}", file=sys.stderr, flush=True)
            os._exit(failure[0])  # the main thread is in a collective that will never return


def _status(error: BaseException) -> int:
    if isinstance(error, Stopped):
        return 128 + error.number
    return 2 if isinstance(error, UserError) else 1


def _cause(error: BaseException) -> str:
    return f"it got signal {error.number}" if isinstance(error, Stopped) else brief(error)


def _ending(status: int, message: str) -> BaseException:
    if status > 128:
        return Stopped(status - 128)
    return UserError(message) if status == 2 else ChildProcessError(message)
