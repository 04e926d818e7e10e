"""Folders of images: flat, one folder a class, or those under train/, val/ and test/."""

import os
from collections.abc import Iterator
from pathlib import Path

from crl_lightning.data.listing import SPLIT_NAMES, Declared, Listing, canonical

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"),
    *(".jfif", ".bmp", ".gif", ".avif", ".ppm", ".pgm", ".pbm"),
)
_UNLABELED = ("unlabeled", "unlabelled")


def list_folder(root: Path) -> Listing:
    """Every image under `root`, sorted by path. A class is the first folder below the split."""
    files = list(_walk(str(root), (), frozenset()))
    folders = {parts[0].lower() for parts in files if len(parts) > 1}
    splits = {SPLIT_NAMES[name] for name in folders if name in SPLIT_NAMES}
    # Beside `bus` and `car`, and with no val/ or test/, `train` is a class.
    has_splits = bool(splits - {Declared.TRAIN}) or folders <= {*SPLIT_NAMES, *_UNLABELED}
    listing = Listing(root)
    for parts in files:
        first = parts[0].lower()
        if has_splits and first in SPLIT_NAMES:
            split, below = SPLIT_NAMES[first], parts[1:]
        elif first in _UNLABELED or (has_splits and Declared.TRAIN in splits):
            split, below = Declared.TRAIN, parts[-1:]
        else:
            split, below = Declared.TRAIN, parts
        listing.add("/".join(parts), canonical(below[0]) if len(below) > 1 else "", split)
    return listing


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
