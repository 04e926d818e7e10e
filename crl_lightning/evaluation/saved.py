"""The finished steps of a final evaluation, kept on disk so that an interrupted one resumes."""

import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from crl_lightning.distributed import gather_objects, rank, world_size
from crl_lightning.evaluation.features import Features
from crl_lightning.files import atomic_write

SCORING = ".scoring"
_KEY_DIGITS = 16
_SHARE_OF_DISK = 0.1  # of the free space, for one write by every rank


def delete_saved_scoring(run: Path, but: str | None = None) -> None:
    """Delete the saved steps in the folder `run`, except those under the key `but`."""
    for folder in (run / SCORING).glob("[0-9a-f]" * _KEY_DIGITS):
        if folder.name != but:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        (run / SCORING).rmdir()


class SavedScoring:
    """Saves results and features on disk. Every rank must call its methods in the same order.

    `key` is a hexadecimal hash of all that decides the scores. A file that cannot be written or
    read only means that its part is computed again.
    """

    keeps_quick_passes = False

    def __init__(self, run: Path, key: str) -> None:
        self.folder = run / SCORING / key[:_KEY_DIGITS]
        if rank() == 0:
            delete_saved_scoring(run, but=self.folder.name)

    def result[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return what was kept under `name`, or else compute and keep it. It must be plain data."""
        path = self.folder / f"{name}.pt"
        result = gather_objects(None if rank() else read_tensors(path))[0]
        if result is None:
            result = compute()
            if rank() == 0:
                write_tensors(path, result)
        return result

    def features(self, name: str) -> list[Features]:
        """Return this rank's share of the blocks that were added under `name`, by any ranks."""
        paths = gather_objects(sorted(self.folder.glob(f"{name}-*.pt")))[0]
        read = map(read_tensors, paths[rank() :: world_size()])
        blocks = [Features(*block) for block in read if block is not None]
        kept, seen = list[Features](), set[int]()
        # A block that could not be read at an earlier start may have been saved twice.
        for owner, each in enumerate(gather_objects([block.rows.tolist() for block in blocks])):
            for place, rows in enumerate(each):
                if seen.isdisjoint(rows):
                    seen.update(rows)
                    kept += blocks[place : place + 1] if owner == rank() else []
        return kept

    def add_features(self, name: str, block: Features) -> None:
        """Keep a block of this rank's features, if the disk has ample room. No other rank waits."""
        if has_room(self.folder.parents[1], block.values.nbytes):
            # A copy, since torch would store all the memory that a slice is part of.
            parts = [part.clone() for part in (block.values, block.labels, block.rows)]
            write_tensors(self.folder / f"{name}-{secrets.token_hex(4)}.pt", parts)

    def drop_features(self, name: str) -> None:
        """Delete the blocks under `name`, once every result that needs them is kept."""
        for path in self.folder.glob(f"{name}-*.pt") if rank() == 0 else ():
            path.unlink(missing_ok=True)


def has_room(folder: Path, size: int) -> bool:
    """Return whether every rank could write so many bytes, and leave most of the disk free."""
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0  # a node may not see it
    return 0 < size < _SHARE_OF_DISK * free / world_size()


def read_tensors(path: Path) -> Any:
    """Return what `write_tensors` saved, or None if the file cannot be read."""
    with suppress(OSError, RuntimeError):
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    return None


def write_tensors(path: Path, value: object) -> None:
    """Save plain data and tensors atomically, or not at all."""
    with suppress(OSError, RuntimeError):  # torch reports a full disk as a RuntimeError
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            torch.save(value, file)
