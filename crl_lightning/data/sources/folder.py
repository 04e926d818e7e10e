"""Folders of images: flat, one folder a class, or those under train/, val/ and test/."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.listing import SPLIT_NAMES, Declared, Listing, Names, canonical

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"),
    *(".jfif", ".bmp", ".gif", ".avif", ".ppm", ".pgm", ".pbm"),
)
_UNLABELED = ("unlabeled", "unlabelled")
Children = dict[tuple[str, ...], set[str]]


def list_folder(root: Path, files: Iterable[str]) -> Listing:
    """The images among `files`, which `walk` found under `root`."""
    paths, others = list[str](), list[str]()
    for file in files:
        (paths if is_image(file) else others).append(file)
    labels, splits = interpret(paths)
    return Listing(Files(root, paths), Names.of(labels), splits, ignored=count_suffixes(others))


def is_image(name: str) -> bool:
    """Whether a file's name is that of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Whether a file or a folder is one that a system or a tool leaves behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def count_suffixes(names: Iterable[str]) -> Counter[str]:
    """How many of the files have each suffix."""
    return Counter(os.path.splitext(name)[1].lower() for name in names)


def interpret(paths: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Each path's label ("" for none) and split.

    Its split is the first folder on it that is one, and its class the first other folder.
    """
    parents = [path.rpartition("/")[0] for path in paths]
    folders = {parent: tuple(filter(None, parent.split("/"))) for parent in set(parents)}
    children: Children = defaultdict(set)
    for folder in folders.values():
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    splits = {
        (*parent, name): SPLIT_NAMES[name.lower()]
        for parent, names in children.items()
        for name in names
        if name.lower() in SPLIT_NAMES and _is_split(parent, name, children)
    }
    has_train = any(len(path) == 1 and split == Declared.TRAIN for path, split in splits.items())

    def meaning(folder: tuple[str, ...]) -> tuple[str, int]:
        depth = next((d for d in range(len(folder)) if folder[: d + 1] in splits), None)
        others = [name for place, name in enumerate(folder) if place != depth]
        unlabeled = not others or others[0].lower() in _UNLABELED or (has_train and depth != 0)
        split = Declared.TRAIN if depth is None else splits[folder[: depth + 1]]
        return "" if unlabeled else canonical(others[0]), int(split)

    meanings = {parent: meaning(folder) for parent, folder in folders.items()}
    labels = [meanings[parent][0] for parent in parents]
    return labels, np.array([meanings[parent][1] for parent in parents], np.int64)


def _is_split(parent: tuple[str, ...], name: str, children: Children) -> bool:
    """`val` and `test` always are. `train` beside `bus`, or `valid` beside `forged`, is a class."""
    others = children[parent] - {name}
    lowered = {other.lower() for other in others}
    return (
        name.lower() in ("val", "test")
        or bool(lowered & SPLIT_NAMES.keys())
        or lowered <= set(_UNLABELED)
        or bool(children.get((*parent, name), set()) & others)
    )


def walk(root: Path) -> Iterator[str]:
    """The path from `root` of every file that is not hidden, sorted."""
    ancestors = {os.path.realpath(folder) for folder in Path(os.path.realpath(root)).parents}
    return _walk(str(root), "", frozenset(ancestors))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a symbolic link back up the tree
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if is_hidden(entry.name):
            continue
        # Unlike the entry's own method, this takes a link to itself for a file.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
