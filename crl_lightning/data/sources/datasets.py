"""Any torch `Dataset`, or a sequence like one."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from crl_lightning.data.decoding.decode import explain
from crl_lightning.data.decoding.levels import extremes
from crl_lightning.data.processes.parallel import MEMORY_BUDGET, parallel_map, processes, runs
from crl_lightning.data.sources.arrays import Scaled, list_array, share_span
from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.folder import is_image
from crl_lightning.data.sources.joined import join
from crl_lightning.data.sources.listing import (
    SPLIT_NAMES,
    Declared,
    Groups,
    Items,
    Listing,
    Names,
    Reading,
    canonical,
    group_from,
    name_from,
)
from crl_lightning.data.sources.records import Record, as_numpy
from crl_lightning.errors import UserError, brief, require

log = logging.getLogger(__name__)

_SPLITS = {"": Declared.TRAIN, "unlabeled": Declared.TRAIN, **SPLIT_NAMES}
_SAMPLED, _CHUNK = 32, 256
_ITEM_BYTES = 1024  # of Python's own, so that a stream of tiny items ends too
_ITEMS = "An item must be an image, (image, label), or a dict with `image` and perhaps `label`."


class _Note(NamedTuple):
    """What an item says besides its picture. A `numbered` label is an index into the classes."""

    label: str = ""
    numbered: bool = True
    group: str = ""
    split: str = ""
    extremes: np.ndarray | None = None


class _Origin(NamedTuple):
    """The file behind an item of an `ImageFolder`, and whether the item is just that file."""

    path: str
    label: int
    unchanged: bool


class _Dataset(Scaled):
    """A user's data set. An item with a file among `files` is identified by that file."""

    def __init__(self, dataset: Any, files: Files | None) -> None:
        self._dataset, self._files = dataset, files

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> bytes | np.ndarray:
        content = Record.of(self._dataset[index]).content(levels=self.levels)
        return content if isinstance(content, bytes) else self.scaled(content)

    def stored(self, index: int) -> bytes | np.ndarray:
        record = Record.of(self._dataset[index])
        deep = isinstance(record.image, Image.Image) and record.image.mode.startswith(("I", "F"))
        return np.asarray(record.image) if deep else record.content()

    def examine(self, index: int) -> Reading:
        record = Record.of(self._dataset[index])
        content = record.content(levels=self.levels)
        reading = Reading.of(content) if isinstance(content, bytes) else self.reading(content)
        if self._files is not None and self._files.name(index):
            stored = self._files.read(index)
        elif isinstance(record.image, Image.Image) and "icc_profile" in record.image.info:
            stored = record.content(False, self.levels)  # type: ignore[assignment]
        else:
            return reading
        return Reading(reading.content, stored, stored)

    def name(self, index: int) -> str:
        return (self._files and self._files.name(index)) or super().name(index)

    def path(self, index: int) -> str | None:
        return self._files.path(index) if self._files and self._files.name(index) else None


def list_dataset(name: str, source: Any) -> Listing:
    """List one data set, or a dict of them by split."""
    parts = source if isinstance(source, Mapping) else {"train": source}
    require(
        parts and all(str(split).lower() in _SPLITS for split in parts),
        f"The data sets are named {list(parts)[:5]}; use train, val, test or unlabeled.",
    )
    listings = {split: _list(name, dataset) for split, dataset in parts.items()}
    for split, listing in listings.items():
        listing.splits = np.maximum(listing.splits, _SPLITS[split.lower()])
        if split.lower() == "unlabeled":
            listing.labels = Names.none(len(listing.items))
    share_span([listing.items for listing in listings.values()])
    return join(listings)


def _list(name: str, dataset: Any) -> Listing:
    if isinstance(dataset, np.ndarray | torch.Tensor):
        return list_array(Path(name), as_numpy(dataset), {})
    require(not isinstance(dataset, DataLoader), "The data is a DataLoader. Give its .dataset.")
    stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
    require(
        hasattr(dataset, "__iter__" if stream else "__len__"),
        f"{name} is not data. Give a path, or a Dataset that has a length or can be iterated.",
    )
    classes = _classes(dataset)
    items, notes = _open(name, _drain(name, dataset) if stream else dataset)
    labels = Names.of([note.label for note in notes], numeric=True)
    indices = all(label.isdecimal() and int(label) < len(classes) for label in labels.names)
    if indices and all(note.numbered for note in notes):
        labels = Names(labels.ids, [classes[int(label)] for label in labels.names])
    unknown = sorted({note.split for note in notes} - _SPLITS.keys())
    require(not unknown, f"{name} has the splits {unknown[:5]}; use train, val or test.")
    splits = np.array([_SPLITS[note.split] for note in notes], np.int64)
    return Listing(items, labels, splits, Groups.of(Names.of([note.group for note in notes])))


def _open(name: str, dataset: Any) -> tuple[Items, list[_Note]]:
    origins = _origins(dataset)
    files = Files(os.getcwd(), [origin.path if origin else "" for origin in origins])
    if all(origin and origin.unchanged for origin in origins):  # decode them as in their folder
        return files, [_Note(str(origin.label)) for origin in origins if origin]
    _check_items(name, dataset)
    items = _Dataset(dataset, files if any(origins) else None)
    items.shareable = _is_shareable(name, dataset)
    parts = runs(len(items), _CHUNK)
    chunks = parallel_map(partial(_notes, dataset), parts, "Reading labels", processes(items))
    notes = [note for chunk in chunks for note in chunk]
    ends = [note.extremes for note in notes if note.extremes is not None]
    items.extremes = extremes(np.concatenate(ends)) if ends else None
    return items, notes


def _origins(dataset: Any) -> list[_Origin | None]:
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        origins = _origins(dataset.dataset)
        return [origins[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [origin for part in dataset.datasets for origin in _origins(part)]
    if not isinstance(dataset, DatasetFolder) or len(dataset) != len(dataset.samples):
        return [None] * len(dataset)
    unchanged = (
        type(dataset).__getitem__ is DatasetFolder.__getitem__
        and dataset.loader is default_loader
        and dataset.transform is None
        and dataset.target_transform is None
    )
    paths = [(os.fspath(path), label) for path, label in dataset.samples]
    return [_Origin(*pair, unchanged) if is_image(pair[0]) else None for pair in paths]


def _classes(dataset: Any) -> list[str]:
    """Return the names of the numbered classes, if the data set has one for each."""
    if isinstance(dataset, Subset):
        return _classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_classes, dataset.datasets)
        require(
            all(other == first or not other or not first for other in others),
            "The parts of the ConcatDataset number different classes. Give them the same ones.",
        )
        return first
    classes = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(classes, Sequence | np.ndarray):
        return []
    names = [canonical(str(name)) for name in classes]
    return names if len(set(names) - {""}) == len(names) else []


def _drain(name: str, stream: Any) -> list[Any]:
    """Read a whole stream into a list, since splits and exact resumes need random access."""
    items, size = [], 0
    for item in stream:
        with suppress(Exception):  # the scan names each unreadable item
            record = Record.of(item)
            content = record.content()
            size += len(content) if isinstance(content, bytes) else content.nbytes
            if isinstance(content, np.ndarray) and not isinstance(record.image, Image.Image):
                item = record._replace(image=content.copy())  # a stream may reuse its buffer
        items.append(item)
        size += _ITEM_BYTES
        require(
            size <= MEMORY_BUDGET,
            f"{name} can only be iterated, and has more than {MEMORY_BUDGET // 2**30} GiB. "
            "Give a Dataset that can be indexed, or the files behind it.",
        )
    return items


def _check_items(name: str, dataset: Any) -> None:
    """Refuse a data set that gives no images, or other ones each time."""
    failures = []
    sample = np.unique(np.linspace(0, len(dataset) - 1, min(_SAMPLED, len(dataset)), dtype=int))
    for index in sample.tolist():
        try:
            first, second = (Record.of(dataset[index]).content() for _ in range(2))
        except Exception as error:  # the scan names each unreadable item
            failures.append(explain(error))
            continue
        require(
            first == second
            if isinstance(first, bytes)
            else np.array_equal(first, second, equal_nan=True),
            f"{name} gives another image each time that item {index} is read, so a run could not "
            "be split or resumed. Remove its random transforms; --views makes the views.",
        )
    if failures and len(failures) == len(sample):
        raise UserError(f"{name} gives no images: {failures[0]}. {_ITEMS}")


def _is_shareable(name: str, dataset: Any) -> bool:
    """Return whether the data set pickles. One with an open file does not, and forks misread it."""
    try:
        with open(os.devnull, "wb") as nowhere:
            cloudpickle.dump(dataset, nowhere, protocol=5, buffer_callback=lambda _: None)
    except Exception as error:  # each kind of handle refuses in its own way
        log.warning("Reading %s without workers, which could not share it: %s.", name, brief(error))
        return False
    return True


def _notes(dataset: Any, indices: Sequence[int]) -> list[_Note]:
    notes = [_Note()] * len(indices)
    for place, index in enumerate(indices):
        with suppress(Exception):  # the scan names each unreadable item
            image, label, group, split = Record.of(dataset[index])
            ends = (
                extremes(as_numpy(image)) if isinstance(image, np.ndarray | torch.Tensor) else None
            )
            numbered, split = not isinstance(label, str | bytes), name_from(split).lower()
            notes[place] = _Note(name_from(label), numbered, group_from(group), split, ends)
    return notes
