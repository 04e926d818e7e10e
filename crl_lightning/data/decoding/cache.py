"""The node's cache folder, which holds scans, unpacked files and decoded images."""

import atexit
import hashlib
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any, Literal

import filelock
import numpy as np

from crl_lightning.errors import UserError

log = logging.getLogger(__name__)

VARIABLE = "CRL_CACHE_DIR"
_KEPT_SECONDS = 30 * 24 * 3600
_RESERVE_BYTES, _RESERVE_SHARE = 2**30, 0.1  # of the free space, left for checkpoints and others
_BLOCK_BYTES = 2**24
_DIGITS = 24


class CacheError(UserError):
    """The cache cannot be used."""


def _refusal(cause: str) -> CacheError:
    return CacheError(f"{cause}. Set {VARIABLE} to a folder with room, outside the data.")


def folder() -> Path:
    """Return the cache folder. The default is local to a node, which a home often is not."""
    own = Path(tempfile.gettempdir(), f"crl-cache-{os.getuid() if os.name == 'posix' else ''}")
    return Path(os.environ.get(VARIABLE) or own).expanduser().resolve()


@contextmanager
def writing() -> Iterator[None]:
    """Report any `OSError` in the block as a failure to write to the cache."""
    try:
        yield
    except OSError as error:
        raise _refusal(f"Cannot write to the cache, {folder()}: {error.strerror}") from error


@contextmanager
def entry(source: str, kind: str, version: bytes = b"") -> Iterator[Path]:
    """Lock the one file of this `kind` for `source`, and delete its other versions.

    The other processes of the node wait here, and then find the work done.
    """
    root = folder()
    if root.is_relative_to(Path(source).resolve()):
        raise _refusal(f"The cache, {root}, is inside the data")
    path = _path(source, kind, version)
    home, lock = path.parent, path.with_name("lock")
    with ExitStack() as stack:
        with writing():
            root.mkdir(0o700, parents=True, exist_ok=True)
            # Anyone can make a folder of that name in the temporary folder, and fill it.
            if os.name == "posix" and not os.getenv(VARIABLE) and root.stat().st_uid != os.getuid():
                raise _refusal(f"The cache, {root}, belongs to another user")
            _delete_unused(root)
            home.mkdir(0o700, exist_ok=True)
            os.utime(home)
            stack.enter_context(filelock.FileLock(lock))
            for other in set(home.iterdir()) - {path, lock}:
                other.unlink()
        yield path


def has_entry(source: str, kind: str, version: bytes) -> bool:
    """Return whether the cache has a file for this entry, complete or not."""
    return os.path.exists(_path(source, kind, version))


@contextmanager
def optional_entry(source: str, kind: str, version: bytes, large: bool) -> Iterator[Path | None]:
    """Like `entry`, but yield None unless the work is `large` enough to be worth caching.

    If the cache cannot be used, this warns and yields None too.
    """
    with ExitStack() as stack:
        try:
            path = stack.enter_context(entry(source, kind, version)) if large else None
        except CacheError as error:
            log.warning("Going on without a cache. %s", error)
            path = None
        yield path


def until_exit(source: str, size: int) -> Path:
    """Return a cache path for a copy of `size` bytes of users' data, deleted when Python exits."""
    with entry(source, f"copy {uuid.uuid4()}") as path:
        atexit.register(_delete_own, path.parent, os.getpid())
        check_room(size)
        return path


def _delete_own(home: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, whose parent still reads it
        shutil.rmtree(home, ignore_errors=True)


def check_room(needed: int, reserve: bool = True) -> None:
    """Refuse to write so many bytes if that would nearly fill the disk.

    A small file needs no fixed `reserve`, only its share of the free space.
    """
    free = shutil.disk_usage(folder()).free
    if needed > free - max(_RESERVE_BYTES * reserve, _RESERVE_SHARE * free):
        raise _refusal(
            f"The cache needs {needed / 1e9:,.2f} GB more and a margin, "
            f"and {folder()} has {free / 1e9:,.2f} GB free"
        )


def unpacked(source: Path, member: str, stream: IO[bytes]) -> Path:
    """Return a cached file of all that `stream` decompresses from `source`, for random access."""
    status = source.stat()
    version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with entry(str(source), f"unpacked {member}", version.encode()) as path:
        if not path.exists():
            partial = path.with_suffix(".partial")
            try:
                _copy(stream, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return path


def _copy(stream: IO[bytes], path: Path) -> None:
    with writing():
        file = path.open("wb")
    with file:
        while block := stream.read(_BLOCK_BYTES):
            check_room(len(block))
            with writing():
                file.write(block)
                file.flush()
        with writing():
            os.fsync(file.fileno())


@dataclass
class Mapped:
    """An array in a file. It travels to another process as its path, not as its content."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"

    def __post_init__(self) -> None:
        self.array  # noqa: B018 (a file that is cut short fails here, not in training)

    @cached_property
    def array(self) -> np.ndarray:
        """The array, read-only."""
        return np.asarray(
            np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}


def _path(source: str, kind: str, version: bytes) -> Path:
    return folder() / f"crl-{_digest(os.fsencode(f'{source}/{kind}'))}" / _digest(version)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


@cache
def _delete_unused(root: Path) -> None:
    for home in root.glob("crl-" + "[0-9a-f]" * _DIGITS):
        with suppress(OSError):  # another process may be deleting it too
            if time.time() - home.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(home)
