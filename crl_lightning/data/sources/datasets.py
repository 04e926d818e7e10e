"""Any torch `Dataset`, or a sequence like one."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from crl_lightning.data.decode import as_shown, explain
from crl_lightning.data.levels import EIGHT_BITS, Span, to_rgb, value_span
from crl_lightning.data.parallel import MEMORY_BUDGET, parallel_map, runs
from crl_lightning.data.sources.arrays import channels_last, list_array, warn_if_stretched
from crl_lightning.data.sources.files import Files, read_file
from crl_lightning.data.sources.joined import join
from crl_lightning.data.sources.listing import (
    SPLIT_NAMES,
    Declared,
    Groups,
    Items,
    Listing,
    Names,
    canonical,
    name_from,
)
from crl_lightning.errors import UserError, require

_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "jpg", "png"), ("label", "target", "cls")
_SAMPLED, _CHUNK = 32, 256
_ITEM_BYTES = 1024  # of Python's own, so that a stream of tiny items ends too


class _Dataset(Items):
    def __init__(self, dataset: Any, span: Span) -> None:
        self._dataset, self._span = dataset, span

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> bytes | np.ndarray:
        content = _content(_parts(self._dataset[index])[0])
        if isinstance(content, bytes):
            return content
        return to_rgb(content, EIGHT_BITS if content.dtype == np.uint8 else self._span)


def list_dataset(name: str, source: Any) -> Listing:
    """One data set, or a dict of them by split."""
    parts = source if isinstance(source, Mapping) else {"train": source}
    splits = {"unlabeled": Declared.TRAIN, **SPLIT_NAMES}
    require(
        parts and all(str(split).lower() in splits for split in parts),
        f"The data sets are named {list(parts)[:5]}; use train, val, test or unlabeled.",
    )
    listings = {split: _list(name, dataset) for split, dataset in parts.items()}
    for split, listing in listings.items():
        listing.splits[:] = splits[split.lower()]
        if split.lower() == "unlabeled":
            listing.labels = Names.none(len(listing.items))
    return join(listings)


def _list(name: str, dataset: Any) -> Listing:
    if isinstance(dataset, np.ndarray | torch.Tensor):
        return list_array(Path(name), _numpy(dataset), {})
    stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
    require(
        hasattr(dataset, "__iter__" if stream else "__len__"),
        f"{name} is not data. Give a path, or a Dataset that has a length or can be iterated.",
    )
    classes = _classes(dataset)
    if stream:
        dataset = _drain(name, dataset)
    items: Items
    if _only_names_files(dataset):  # which we then decode as we would their folder
        items = Files(os.getcwd(), [os.fspath(path) for path, _ in dataset.samples])
        notes = [(str(label), "") for _, label in dataset.samples]
    else:
        items = _Dataset(dataset, _examine(name, dataset))
        chunks = parallel_map(partial(_notes, dataset), runs(len(items), _CHUNK), "Reading labels")
        notes = [note for chunk in chunks for note in chunk]
    labels = Names.of([label for label, _ in notes], numeric=True)
    if all(label.isdecimal() and int(label) < len(classes) for label in labels.names):
        labels = Names(labels.ids, [classes[int(label)] for label in labels.names])
    groups = Groups.of(Names.of([group for _, group in notes]))
    return Listing(items, labels, np.zeros(len(items), np.int64), groups)


def _only_names_files(dataset: Any) -> bool:
    return (
        type(dataset).__getitem__ is DatasetFolder.__getitem__
        and dataset.loader is default_loader
        and dataset.transform is None
        and dataset.target_transform is None
    )


def _classes(dataset: Any) -> list[str]:
    """The names of the numbered classes, if the data set has one for each."""
    if isinstance(dataset, Subset):
        return _classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_classes, dataset.datasets)
        require(
            all(other == first or not other or not first for other in others),
            "The parts of the ConcatDataset number different classes. Give them the same ones.",
        )
        return first
    if getattr(dataset, "target_transform", None) is not None:
        return []
    names = [canonical(str(name)) for name in getattr(dataset, "classes", None) or []]
    return names if len(set(names) - {""}) == len(names) else []


def _drain(name: str, stream: Any) -> list[dict[str, Any]]:
    """A stream's items, since splits and exact resuming need them in any order."""
    items, size = [], 0
    for item in stream:
        image, label, group = _parts(item)
        content = _content(image)
        items.append({"image": content, "label": label, "group": group})
        size += _ITEM_BYTES + (len(content) if isinstance(content, bytes) else content.nbytes)
        require(
            size <= MEMORY_BUDGET,
            f"{name} can only be iterated, and has more than {MEMORY_BUDGET // 2**30} GiB. "
            "Give a Dataset that can be indexed, or the files behind it.",
        )
    return items


def _examine(name: str, dataset: Any) -> Span:
    """Check some items, and find their range of values."""
    extremes, failures = [], []
    sample = np.unique(np.linspace(0, len(dataset) - 1, min(_SAMPLED, len(dataset)), dtype=int))
    for index in sample.tolist():
        try:
            first, second = (_content(_parts(dataset[index])[0]) for _ in range(2))
        except Exception as error:  # the scan names each unreadable item
            failures.append(explain(error))
            continue
        require(
            first == second
            if isinstance(first, bytes)
            else np.array_equal(first, second, equal_nan=True),
            f"{name} gives another image each time that item {index} is read, so its held-out "
            "images cannot be recognised. Remove its random transforms; --views makes the views.",
        )
        if isinstance(first, np.ndarray) and first.dtype != np.uint8:
            extremes.append(np.array([np.nanmin(first), np.nanmax(first)], first.dtype))
    if failures and len(failures) == len(sample):
        raise UserError(
            f"{name} gives no images: {failures[0]}. An item must be an image, "
            "(image, label), or a dict with `image` and perhaps `label` and `group`."
        )
    span = value_span(np.concatenate(extremes)) if extremes else EIGHT_BITS
    warn_if_stretched(name, span)
    return span


def _parts(item: Any) -> tuple[Any, Any, Any]:
    """An item's image, label and group."""
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        return image, label, item.get("group")
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None, None
    return item, None, None


def _content(image: Any) -> bytes | np.ndarray:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return read_file(image)
    if isinstance(image, Image.Image):
        return as_shown(image)
    if isinstance(image, np.ndarray | torch.Tensor):
        return channels_last(_numpy(image))
    raise ValueError(f"a {type(image).__name__} is not an image")


def _numpy(values: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _notes(dataset: Any, indices: Sequence[int]) -> list[tuple[str, str]]:
    """Each item's label and group."""
    notes = [("", "")] * len(indices)
    for place, index in enumerate(indices):
        with suppress(Exception):  # the scan names each unreadable item
            _, label, group = _parts(dataset[index])
            notes[place] = name_from(label), name_from(group)
    return notes
