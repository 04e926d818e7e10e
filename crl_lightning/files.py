"""Writing files safely, and reducing values to what YAML and checkpoints can hold."""

import dataclasses
import enum
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, sync and rename, so that `path` is always a whole file."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        with suppress(OSError):  # this makes the rename durable, on systems that allow it
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until what was written to `path` is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete_partial_files(folder: Path) -> None:
    """Delete the leftovers of interrupted writes. Nothing may be writing to `folder`."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically with UTF-8 text."""
    with atomic_write(path) as file:
        file.write(text.encode())


def plain(value: Any) -> Any:
    """Convert dataclasses, tuples, enums, paths and NumPy values to built-in types."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
