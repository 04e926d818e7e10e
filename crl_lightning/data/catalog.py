"""A source, read into arrays with one row for each readable image."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crl_lightning.data.folder import IMAGE_SUFFIXES, list_folder
from crl_lightning.data.images import Images
from crl_lightning.data.manifest import MANIFEST_SUFFIXES, read_manifest
from crl_lightning.data.scan import content_hash, scan
from crl_lightning.errors import require

DIGITS = "sklearn:digits"
UNLABELED = -1
Source = str | os.PathLike[str]


class Groups(NamedTuple):
    """Memberships as a list of pairs: image `rows[i]` is in the group `names[ids[i]]`."""

    rows: np.ndarray
    ids: np.ndarray
    names: Sequence[str]


@dataclass(frozen=True)
class Catalog:
    """`labels` index the sorted names in `classes`; `splits` holds `Declared` values."""

    name: str
    images: Images
    hashes: np.ndarray
    labels: np.ndarray
    classes: list[str]
    splits: np.ndarray
    groups: Groups

    def __len__(self) -> int:
        return len(self.hashes)

    def classes_as_groups(self) -> Groups:
        """Each class as one group."""
        rows = np.flatnonzero(self.labels != UNLABELED)
        return Groups(rows, self.labels[rows], self.classes)


def source_name(source: Source | Catalog) -> str:
    """A name for the source that holds from any working directory."""
    if isinstance(source, Catalog):
        return source.name
    require(os.fspath(source), "The path of the data is empty. Give a folder or a CSV file.")
    return DIGITS if source == DIGITS else os.path.abspath(os.path.expanduser(source))


def open_catalog(source: Source | Catalog) -> Catalog:
    """Read a folder, a manifest, or `sklearn:digits`."""
    if isinstance(source, Catalog):
        return source
    name = source_name(source)
    if name == DIGITS:
        return _digits()
    path = Path(name)
    require(path.exists(), f"{path} does not exist. Give a folder of images or a CSV file.")
    if path.is_dir():
        listing = list_folder(path)
    else:
        require(
            path.suffix.lower() in MANIFEST_SUFFIXES,
            f"{path} is neither a folder nor a .csv or .tsv file. Give one of those.",
        )
        listing = read_manifest(path)
    require(
        listing.paths, f"{path} holds no images. Add files such as {' '.join(IMAGE_SUFFIXES[:5])}."
    )

    images, hashes, rows = scan(listing)
    labels, classes = index_names([listing.labels[row] for row in rows])
    new_rows = np.full(len(listing.paths), -1)
    new_rows[rows] = np.arange(len(rows))
    members = new_rows[listing.members]
    readable = np.flatnonzero(members >= 0)
    groups = Groups(members[readable], *index_names([listing.groups[i] for i in readable]))
    return Catalog(name, images, hashes, labels, classes, np.array(listing.splits)[rows], groups)


def index_names(names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each name's place among the sorted distinct ones, and those. An empty name has none."""
    distinct = sorted(set(names) - {""})
    index = {"": UNLABELED} | {name: place for place, name in enumerate(distinct)}
    return np.array([index[name] for name in names], np.int64), distinct


def _digits() -> Catalog:
    from sklearn.datasets import load_digits  # slow to import, and needed only here

    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None].repeat(3, axis=-1)
    images = Images(Path(), None, np.full((len(pixels), 2), 8, np.int32), pixels)
    hashes = np.array([content_hash(image.tobytes()) for image in pixels])
    labels, classes = index_names([str(digit) for digit in digits.target])
    nobody = np.zeros(0, np.int64)
    return Catalog(
        DIGITS, images, hashes, labels, classes, np.zeros_like(labels), Groups(nobody, nobody, [])
    )
