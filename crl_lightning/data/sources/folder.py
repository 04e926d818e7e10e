"""Folders of images: flat, one folder a class, or those under train/, val/ and test/."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.layouts import interpret, masks_among
from crl_lightning.data.sources.listing import Groups, Listing, Names
from crl_lightning.data.sources.sidecars import is_label_table, table_labels

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"),
    *(".jfif", ".bmp", ".gif", ".avif", ".ppm", ".pgm", ".pbm"),
)


def list_folder(root: Path, files: Iterable[str], encoding: str | None, literal: bool) -> Listing:
    """List the images among `files`, which `walk` found under `root`."""
    paths, tables, others = list[str](), list[str](), list[str]()
    for file in files:
        is_table = not literal and is_label_table(file)
        (paths if is_image(file) else tables if is_table else others).append(file)
    ignored = count_suffixes(others)
    if not literal and (masks := masks_among(paths)):
        paths, ignored["mask"] = [path for path in paths if path not in masks], len(masks)
    labels, splits, groups, doubt = interpret(paths, literal)
    listed = table_labels(root, tables, paths, encoding)
    if listed:
        labels = [listed.get(path, label) for path, label in zip(paths, labels, strict=True)]
    else:
        ignored += count_suffixes(tables)
    items, grouped = Files(root, paths), Groups.of(Names.of(groups))
    return Listing(items, Names.of(labels), splits, grouped, ignored, True, "" if listed else doubt)


def is_image(name: str) -> bool:
    """Return whether a file's name is that of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Return whether a file or a folder is one that a system or a tool leaves behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def count_suffixes(names: Iterable[str]) -> Counter[str]:
    """Return how many of the files have each suffix."""
    return Counter(os.path.splitext(name)[1].lower() for name in names)


def files_in(root: Path, apart: Sequence[str]) -> tuple[Path, list[str]]:
    """Return `root` and its files, without those that are read `apart`.

    If that leaves one folder of class folders, it is the training set, and takes the root's place.
    """
    inside = (Path(place) for place in apart if Path(place).is_relative_to(root))
    prefixes = tuple(f"{place.relative_to(root).as_posix()}/" for place in inside)
    files = [file for file in walk(root) if not f"{file}/".startswith(prefixes)]
    tops = {file.partition("/")[0] for file in files if "/" in file} if prefixes else set()
    return files_in(root / tops.pop(), apart) if len(tops) == 1 else (root, files)


def walk(root: Path) -> Iterator[str]:
    """Yield the path from `root` of every file that is not hidden, in sorted order."""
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
