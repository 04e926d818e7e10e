"""The interface of every source: its items, and what it says of them before any is opened."""

import hashlib
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from crl_lightning.data.decoding.levels import UNDECIDED, Levels

UNLABELED = -1
# What programs and spreadsheets write for no label. NA is North America too often to be one.
MISSING_LABELS = {"-1", "-1.0", "NaN", "nan", "n/a", "N/A", "#N/A", "<NA>"}
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d*)\.0+")


class Declared(IntEnum):
    """The split in which the user put an image. Where there are two, the later one wins."""

    TRAIN = 0
    VAL = 1
    TEST = 2


SPLIT_NAMES = {
    "train": Declared.TRAIN,
    "training": Declared.TRAIN,
    "val": Declared.VAL,
    "valid": Declared.VAL,
    "validation": Declared.VAL,
    "test": Declared.TEST,
    "testing": Declared.TEST,
}


class Reading(NamedTuple):
    """An item's `content`, and the `stored` bytes and the `picture` that identify it."""

    content: bytes | np.ndarray
    stored: bytes | np.ndarray
    picture: bytes | np.ndarray

    @classmethod
    def of(cls, content: bytes | np.ndarray) -> Reading:
        """Return the reading of an item that was not transformed."""
        return cls(content, content, content)


class Items:
    """Random access to a source's images. Workers share it, so it holds arrays and no lists."""

    slow = True  # whether reading costs more than a copy, so that caching can be faster
    shareable = True  # whether several processes may read at once
    holds_text = False
    levels: Levels | None = UNDECIDED

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, index: int) -> bytes | np.ndarray:
        """Return an image file's bytes, or uint8 [H, W, 3]. It may raise anything."""
        raise NotImplementedError

    def stored(self, index: int) -> bytes | np.ndarray:
        """Return what `read` does, except that an array keeps its own values and bands."""
        return self.read(index)

    def value_extremes(self) -> np.ndarray | None:
        """Return the least and greatest value of all items, if known and not 8-bit."""
        return None

    def use(self, levels: Levels | None) -> None:
        """Convert stored values to pixels by `levels` from now on."""
        self.levels = levels

    def examine(self, index: int) -> Reading:
        """Read an item for the scan, together with what identifies it."""
        return Reading.of(self.read(index))

    def announce(self, indices: Iterable[int]) -> None:
        """Say which items will be read next, so that the disk can fetch them all at once."""

    def name(self, index: int) -> str:
        """Return what messages call an item."""
        return f"row {index}"

    def path(self, index: int) -> str | None:
        """Return an item's absolute path, if it has one."""
        return None

    def stamp(self, index: int) -> Stamp | None:
        """Return what shows whether an item has changed without reading it, if anything does."""
        return None


class Stamp(NamedTuple):
    """Items with one `key` have the same content, of `size` bytes, last `changed` at that time."""

    key: int
    size: int
    changed: int

    @classmethod
    def of(cls, path: str | bytes | os.PathLike[str], status: os.stat_result) -> Stamp:
        """Stamp a file. Tools can set its time of modification back, but not its time of change."""
        # Some file systems number no files.
        file = status.st_ino or int.from_bytes(hashlib.sha256(os.fsencode(path)).digest())
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(hash((status.st_dev, file, status.st_size, *times)), status.st_size, times[1])

    def part(self, place: int, size: int) -> Stamp:
        """Return the stamp of one item inside this file."""
        return Stamp(hash((self.key, place)), size, self.changed)


class Names(NamedTuple):
    """Row i has the name `names[ids[i]]`, or none if its id is `UNLABELED`."""

    ids: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, texts: Sequence[str], numeric: bool = False) -> Names:
        """Number the `texts` in sorted order, as numbers if `numeric` and all are. "" is none."""
        names = sorted(set(texts) - {""})
        if numeric and all(name.isdecimal() for name in names):
            names.sort(key=int)
        index = {"": UNLABELED} | {name: place for place, name in enumerate(names)}
        return cls(np.fromiter(map(index.__getitem__, texts), np.int64, len(texts)), names)

    @classmethod
    def none(cls, count: int) -> Names:
        """Return `count` rows that have no name."""
        return cls(np.full(count, UNLABELED), [])

    def select(self, rows: np.ndarray) -> Names:
        """Return the names of `rows`, without those that none of them has."""
        ids = self.ids[rows]
        present = np.bincount(ids[ids != UNLABELED], minlength=len(self.names)) > 0
        places = np.append(np.cumsum(present) - 1, UNLABELED)
        return Names(places[ids], [self.names[place] for place in np.flatnonzero(present).tolist()])


class Groups(NamedTuple):
    """Memberships as a list of pairs: image `rows[i]` is in the group `names[ids[i]]`."""

    rows: np.ndarray
    ids: np.ndarray
    names: Sequence[str]

    @classmethod
    def of(cls, names: Names) -> Groups:
        """Put each row that has a name in the group of that name."""
        rows = np.flatnonzero(names.ids != UNLABELED)
        return cls(rows, names.ids[rows], names.names)


@dataclass
class Listing:
    """A label and a `Declared` split for each item. `ignored` counts other files by their kind.

    Groups that are only folders below a class decide the splits, but never the training pairs.
    """

    items: Items
    labels: Names
    splits: np.ndarray
    groups: Groups = field(default_factory=lambda: Groups.of(Names.none(0)))
    ignored: Counter[str] = field(default_factory=Counter)
    groups_are_folders: bool = False
    doubt: str = ""  # why its labels cannot be trusted, and how to say what was meant


class Texts:
    """Strings in one block of bytes, since forked workers would copy a list as they read it."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [os.fsencode(text) for text in texts]
        self._bytes = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._bytes[self._starts.item(index) : self._starts.item(index + 1)]


def canonical(name: str) -> str:
    """Normalise a class or group name, since programs store accents and spaces differently."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def name_from(value: Any) -> str:
    """Return text or a whole number as a name, and "" for -1, boxes, masks and the like."""
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        value = str(int(value))
    text = value.decode() if isinstance(value, bytes) else value
    return canonical(text.strip()) if isinstance(text, str) and text.strip() != "-1" else ""


def label_from(value: Any) -> str:
    """Return the class that a table's cell names, or "" for none. A fraction is a `ValueError`."""
    if isinstance(value, float) and math.isfinite(value) and not value.is_integer():
        raise ValueError(f"the label {value} is a fraction, and not the name of a class")
    name = name_from(value)
    if _WHOLE_NUMBER.fullmatch(name):  # pandas writes 3.0 for 3 in a column that has gaps
        name = name.partition(".")[0]
    return "" if name in MISSING_LABELS else name


def group_from(value: Any) -> str:
    """Return any value as a group's name, since dropping one could let it cross a split."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value != value or value == -1:
        return ""
    return name_from(value) if isinstance(value, str | bytes) else name_from(value) or str(value)
