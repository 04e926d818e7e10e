"""Folders of images: flat, one folder a class, or those under train/, val/ and test/."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from crl_lightning.data.listing import SPLIT_NAMES, Declared, Listing, canonical

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"),
    *(".jfif", ".bmp", ".gif", ".avif", ".ppm", ".pgm", ".pbm"),
)
_UNLABELED = ("unlabeled", "unlabelled")
Children = dict[tuple[str, ...], set[str]]


def list_folder(root: Path) -> Listing:
    """Every image under `root`, sorted by path.

    Its split is the first folder on its path that is one, and its class the first other folder.
    """
    files = list(_walk(str(root), (), frozenset()))
    folders = dict.fromkeys(parts[:-1] for parts in files)
    children: Children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    splits = {
        (*parent, name): SPLIT_NAMES[name.lower()]
        for parent, names in children.items()
        for name in names
        if name.lower() in SPLIT_NAMES and _is_split(parent, name, children)
    }
    has_train = any(len(path) == 1 and split == Declared.TRAIN for path, split in splits.items())

    def interpret(folder: tuple[str, ...]) -> tuple[str, Declared]:
        depth = next((d for d in range(len(folder)) if folder[: d + 1] in splits), None)
        others = [name for place, name in enumerate(folder) if place != depth]
        unlabeled = not others or others[0].lower() in _UNLABELED or (has_train and depth != 0)
        split = Declared.TRAIN if depth is None else splits[folder[: depth + 1]]
        return "" if unlabeled else canonical(others[0]), split

    meanings = {folder: interpret(folder) for folder in folders}
    listing = Listing(root)
    for parts in files:
        listing.add("/".join(parts), *meanings[parts[:-1]])
    return listing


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


def _walk(folder: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[tuple[str, ...]]:
    real = os.path.realpath(folder)
    if real in above:  # a symbolic link back up the tree
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, entry.name), above | {real})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield (*parts, entry.name)
