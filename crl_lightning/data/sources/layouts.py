"""What the folders on each file's path mean: its split, its class and its group, or a mask."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from crl_lightning.data.sources.listing import SPLIT_NAMES, Declared, canonical
from crl_lightning.data.sources.splitnames import (
    IMAGE_WORDS,
    UNLABELED_NAMES,
    matching_splits,
    split_in,
    subject_of,
)

FEWEST_GROUPS = 5  # in a class, so that a fifth of them can be held out
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotations", "trimaps", "depth", "gt", "truth"}
_MASK_WORDS |= {"segmentation", "segmentations"}
_PHOTO_WORDS = IMAGE_WORDS | {"rgb"}
# The other words in Pascal VOC's, Cityscapes' and MVTec's names, such as `gtFine`.
_QUALIFIERS = {"class", "object", "fine", "coarse", "left", "bit", "ground", "seg"}
_NO_CLASSES = UNLABELED_NAMES | _MASK_WORDS
_MASK_ENDING = re.compile(r"[._-](?:mask|seg|segmentation|gt)(?:_\d+)?\.\w+$", re.IGNORECASE)
Folder = tuple[str, ...]


class Meanings(NamedTuple):
    """Each path's label, split and group. "" is no label, or no group.

    `doubt` explains any other reading that is as plausible.
    """

    labels: list[str]
    splits: np.ndarray
    groups: list[str]
    doubt: str


class _Meaning(NamedTuple):
    label: str
    split: Declared
    below: str  # the folder under the class


class _Tree:
    """The folders that hold `paths`. If `literal`, only the splits' plain names count."""

    def __init__(self, paths: Iterable[str], literal: bool) -> None:
        self.literal, self.unlabeled = literal, UNLABELED_NAMES
        if literal:
            self.unlabeled = {"unlabeled", "unlabelled"}
        self.parents = [path.rpartition("/")[0] for path in paths]
        self.folders = {name: tuple(filter(None, name.split("/"))) for name in set(self.parents)}
        self.children: dict[Folder, set[str]] = defaultdict(set)
        for folder in self.folders.values():
            for depth, name in enumerate(folder):
                self.children[folder[:depth]].add(name)
        self.splits = {
            (*parent, name): split
            for parent in list(self.children)
            for name, split in self._splits_in(parent).items()
        }
        self.top = self._top()
        self.has_train = any(
            folder[:-1] == self.top and split == Declared.TRAIN
            for folder, split in self.splits.items()
        )

    def _splits_in(self, parent: Folder) -> dict[str, Declared]:
        names = self.children[parent]
        plain = {
            name: SPLIT_NAMES[name.lower()]
            for name in names
            if name.lower() in SPLIT_NAMES and self._is_split(parent, name)
        }
        matching = {} if self.literal else matching_splits(names)
        # Among `sales` and `legal`, flat folders called `training` and `dev` are classes too.
        flat = not any((*parent, name) in self.children for name in matching)
        others = (name for name in names - matching.keys() if not subject_of(name) & _NO_CLASSES)
        return plain if matching and flat and len(list(others)) > 1 else plain | matching

    def _is_split(self, parent: Folder, name: str) -> bool:
        """Return whether a folder is a split. `val` and `test` are; `train` beside `bus` is not."""
        others = self.children[parent] - {name}
        lowered = {other.lower() for other in others}
        return (
            name.lower() in ("val", "test")
            or bool(lowered & SPLIT_NAMES.keys())
            or lowered <= self.unlabeled
            or bool(self.children.get((*parent, name), set()) & others)
        )

    def _top(self) -> Folder:
        """Return the folder that holds the splits, if all else is only wrapped around it."""
        folder: Folder = ()
        while not self.literal and len(names := self.children.get(folder, ())) == 1:
            folder = (*folder, *names)
            if folder in self.splits:
                break
            if any((*folder, name) in self.splits for name in self.children.get(folder, ())):
                return folder
        return ()

    def _wraps(self, folder: Folder) -> bool:
        """Return whether a folder only wraps its parent's content, as `val/images` does."""
        if self.literal or len(self.children[folder[:-1]]) > 1:
            return False
        doubled = folder[:-1] in self.splits and folder[-2] == folder[-1]
        return doubled or folder[-1].lower() in IMAGE_WORDS or folder == self.top[: len(folder)]

    def meaning(self, folder: Folder) -> _Meaning:
        """Read a path: its first split folder is the split, and its first other one the class."""
        steps = [folder[:depth] for depth in range(1, len(folder) + 1)]
        split = next((step for step in steps if step in self.splits), None)
        others = [step[-1] for step in steps if step != split and not self._wraps(step)]
        beside_splits = self.has_train and (split is None or split[:-1] != self.top)
        declared = Declared.TRAIN if split is None else self.splits[split]
        if not others or others[0].lower() in self.unlabeled or beside_splits:
            return _Meaning("", declared, "")
        return _Meaning(canonical(others[0]), declared, canonical("".join(others[1:2])))

    def doubt(self) -> str:
        """Return a message if a folder may be a held-out set that has no usual name."""
        if any(split != Declared.TRAIN for split in self.splits.values()):
            return ""
        names = sorted(
            n for n in self.children.get(self.top, ()) if n.lower() not in self.unlabeled
        )
        inside = {name: self.children.get((*self.top, name), set()) for name in names}
        for named in (name for name in names if split_in(name) is not None):
            for other in (name for name in names if name != named):
                if len(inside[named] & inside[other]) > 1:
                    return (
                        f"has the same folders in {named}/ and {other}/, so those may be splits. "
                        "Name the held-out one with --test or --val. If both are classes, or for "
                        "training, list the files in a manifest."
                    )
        return ""

    def masks_in(self, parent: Folder) -> set[str]:
        """Return the folders that are named for masks, if they stand beside images or splits."""
        named = {name for name in self.children[parent] if _is_about(name, _MASK_WORDS)}
        beside = (
            _is_about(name, _PHOTO_WORDS) or self.splits.get((*parent, name)) == Declared.TRAIN
            for name in self.children[parent] - named
        )
        return named if named and any(beside) else set()


def _is_about(name: str, words: set[str]) -> bool:
    subject = subject_of(name) - _QUALIFIERS
    return bool(subject) and subject <= words


def interpret(paths: Sequence[str], literal: bool = False) -> Meanings:
    """Return what the folders say of each path. See `list_source` for `literal`."""
    tree = _Tree(paths, literal)
    meanings = {name: tree.meaning(folder) for name, folder in tree.folders.items()}
    below = defaultdict[str, set[str]](set)
    for meaning in meanings.values():
        if meaning.below:
            below[meaning.label].add(meaning.below)

    def group(meaning: _Meaning) -> str:
        if literal or not meaning.below or len(below[meaning.label]) < FEWEST_GROUPS:
            return ""
        # A patient may be in two classes. Clips are often numbered anew in each split.
        return f"{meaning.split.name.lower()}/{meaning.below}"

    groups = {name: group(meaning) for name, meaning in meanings.items()}
    return Meanings(
        [meanings[name].label for name in tree.parents],
        np.array([meanings[name].split for name in tree.parents], np.int64),
        [groups[name] for name in tree.parents],
        "" if literal else tree.doubt(),
    )


def masks_among(paths: Sequence[str]) -> set[str]:
    """Return the images that are masks: in a folder of them, or named after an image beside."""
    tree = _Tree(paths, literal=False)
    of_masks = {(*parent, name) for parent in tree.children for name in tree.masks_in(parent)}
    inside = {
        name
        for name, folder in tree.folders.items()
        if any(folder[: depth + 1] in of_masks for depth in range(len(folder)))
    }
    masks = {path for path, parent in zip(paths, tree.parents, strict=True) if parent in inside}
    if named := [match for match in map(_MASK_ENDING.search, paths) if match]:
        stems = {path.rpartition(".")[0] for path in paths}
        masks |= {match.string for match in named if match.string[: match.start()] in stems}
    return masks
