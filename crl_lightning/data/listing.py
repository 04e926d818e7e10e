"""What a source says about its files, before any is opened."""

import unicodedata
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path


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


def canonical(name: str) -> str:
    """One spelling for a class or group, whose accents macOS and Windows store differently."""
    return unicodedata.normalize("NFC", name)


@dataclass
class Listing:
    """One entry an image: its path from `root`, its label ("" for none) and its split.

    `members` and `groups` run in parallel: image `members[i]` belongs to group `groups[i]`.
    """

    root: Path
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    splits: list[Declared] = field(default_factory=list)
    members: list[int] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)

    def add(self, path: str, label: str, split: Declared) -> int:
        """Append an image and return its row."""
        self.paths.append(path)
        self.labels.append(label)
        self.splits.append(split)
        return len(self.paths) - 1
