"""Images in `.npz` and `.npy` files, or in an array."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from crl_lightning.data.decoding.cache import Mapped
from crl_lightning.data.decoding.decode import MAX_PIXELS
from crl_lightning.data.decoding.levels import (
    EIGHT_BITS,
    Levels,
    Span,
    extremes,
    to_rgb,
    value_span,
)
from crl_lightning.data.sources import npz
from crl_lightning.data.sources.columns import Columns
from crl_lightning.data.sources.joined import join
from crl_lightning.data.sources.listing import (
    SPLIT_NAMES,
    UNLABELED,
    Groups,
    Items,
    Listing,
    Names,
    Reading,
    Stamp,
)
from crl_lightning.errors import require

log = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy")
_ADVICE = "Save it with numpy.savez(file, images=..., labels=...)."
# The names of images and their labels: ours, MedMNIST's and Keras's.
_PAIRS = {"images": ("labels", None)}
_PAIRS_BY_SPLIT = {
    images.format(name): (labels.format(name), split)
    for name, split in SPLIT_NAMES.items()
    for images, labels in (("{}_images", "{}_labels"), ("x_{}", "y_{}"))
}
_SPELLINGS = {"label": "labels", "group": "groups", "splits": "split"}
_MAX_CHANNELS, _MAX_BANDS = 4, 16
_CHANNELS = f"1 to {_MAX_BANDS} channels"


class Scaled(Items):
    """Items that may be arrays of any type, with these `extremes`.

    Where the levels give no range, they take the `span` of their own source.
    """

    extremes: np.ndarray | None = None
    span: Span = EIGHT_BITS

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Convert stored values to uint8 [H, W, 3]."""
        span = (self.levels or Levels()).span_of(values) or self.span
        return to_rgb(values, span, alpha=self.levels is None)

    def value_extremes(self) -> np.ndarray | None:
        return self.extremes

    def reading(self, values: np.ndarray) -> Reading:
        """Identify an array by its values, so that a copy is found however it is scaled."""
        pixels = self.scaled(values)
        return Reading(pixels, pixels if values.dtype == np.uint8 else values.tobytes(), pixels)


class Arrays(Scaled):
    """The images [N, H, W] or [N, H, W, C] of `stored`."""

    slow = False

    def __init__(self, stored: np.ndarray | Mapped, stamp: Stamp | None = None) -> None:
        self._stored, self._stamp = stored, stamp
        self.extremes = extremes(_array(stored))

    def __len__(self) -> int:
        return self._stored.shape[0]

    def read(self, index: int) -> np.ndarray:
        return self.scaled(self.stored(index))

    def stored(self, index: int) -> np.ndarray:
        return channels_last(_array(self._stored)[index])

    def examine(self, index: int) -> Reading:
        return self.reading(self.stored(index))

    def stamp(self, index: int) -> Stamp | None:
        return self._stamp and self._stamp.part(index, self._stamp.size // len(self))


def channels_last(image: np.ndarray) -> np.ndarray:
    """Return an image as [H, W] or [H, W, C], moving the channels of [C, H, W]."""
    axis = _channel_axis(image.shape) if image.ndim == 3 else 2 if image.ndim == 2 else None
    if axis is None or not image.size:
        raise ValueError(f"shape {list(image.shape)} is not an image with {_CHANNELS}")
    return image if axis else image.transpose(1, 2, 0)


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the channels' axis, first or last. With many bands it must be the shortest."""
    if min(shape[0], shape[2]) <= _MAX_CHANNELS:
        return 2 if shape[2] <= _MAX_CHANNELS else 0
    axis = int(np.argmin(shape))
    clear = axis != 1 and shape[axis] <= _MAX_BANDS and shape.count(shape[axis]) == 1
    return axis if clear else None


def share_span(parts: Sequence[Items]) -> None:
    """Give all the parts of a source one range, so that its splits look alike."""
    scaled = [part for part in parts if isinstance(part, Scaled) and part.extremes is not None]
    if not scaled:
        return
    span = value_span(np.concatenate([cast(np.ndarray, part.extremes) for part in scaled]))
    for part in scaled:
        part.span = span


def list_arrays(path: Path) -> Listing:
    """List an `.npz` file, or an `.npy` file with any labels beside it."""
    stamp = Stamp.of(path, path.stat())
    parts = _npy(path, stamp) if path.suffix.lower() == ".npy" else _npz(path, stamp)
    share_span([part.items for part in parts.values()])
    return join(parts)


def _npy(path: Path, stamp: Stamp) -> dict[str, Listing]:
    name = re.sub("^[xX](?=[_.])", "y", path.name.replace("images", "labels"))
    beside, arrays = path.with_name(name), {}
    if beside != path and beside.exists():
        with npz.reading(beside, "Save it with numpy.save."):
            arrays["labels"] = npz.map_npy(beside).array
    with npz.reading(path, _ADVICE):
        images = npz.map_npy(path)
    return {"images": list_array(path, images, arrays, stamp=stamp)}


def _npz(path: Path, stamp: Stamp) -> dict[str, Listing]:
    with npz.open_npz(path, _ADVICE) as file:
        pairs = _PAIRS if "images" in file else _PAIRS_BY_SPLIT
        names = [name for name in pairs if name in file]
        require(names, f"{path} has no images array, only {file.files[:6]}. {_ADVICE}")
        known = {*(pairs[name][0] for name in names), "classes", "groups", "split"}
        others = {name: _SPELLINGS.get(name, name) for name in file.files if name not in names}
        if unknown := [name for name, meaning in others.items() if meaning not in known]:
            log.warning(
                "Ignoring %s in %s; only %s go with images.", unknown[:6], path, sorted(known)
            )
        arrays = {
            meaning: npz.load_member(path, file, name, _ADVICE)
            for name, meaning in others.items()
            if meaning in known
        }
        parts = {}
        for place, name in enumerate(names):
            labels, split = pairs[name]
            stored = npz.map_member(path, file, name, _ADVICE)
            parts[name] = list_array(path, stored, arrays, labels, stamp.part(place, stamp.size))
            if split is not None:
                parts[name].splits[:] = split
    return parts


def list_array(
    name: Path,
    stored: np.ndarray | Mapped,
    arrays: Mapping[str, np.ndarray],
    labels: str = "labels",
    stamp: Stamp | None = None,
) -> Listing:
    """List the images of one array, with the columns that `arrays` holds."""
    images = _array(stored)
    shape = images.shape[1:]
    require(
        images.dtype.kind in "fiub"
        and images.size
        and (
            (len(shape) == 2 and min(shape) > _MAX_CHANNELS)  # [H, W, 3] is one image, not many
            or (len(shape) == 3 and _channel_axis(shape) is not None)
        ),
        f"{name}: the images are {images.dtype.name} of shape {list(images.shape)}. "
        f"Give numbers of shape [N, H, W] or [N, H, W, C], with {_CHANNELS}.",
    )
    require(
        np.prod(channels_last(images[0]).shape[:2]) <= MAX_PIXELS,
        f"{name}: the images are over the limit of {MAX_PIXELS / 1e6:.0f} million pixels. "
        "Tile them.",
    )
    columns = Columns(name, _one_label_each(name, arrays, labels), len(images), "images")
    return Listing(
        Arrays(stored, stamp),
        _without_minus_one(columns.labels(labels)),
        columns.splits(),
        Groups.of(_without_minus_one(columns.names("groups"))),
    )


def _one_label_each(
    name: Path, arrays: Mapping[str, np.ndarray], key: str
) -> dict[str, np.ndarray]:
    """Turn one-hot labels into classes, and drop labels that give an image several classes."""
    arrays = dict(arrays)
    if key in arrays and arrays[key].ndim == 2 and arrays[key].shape[1] > 1:
        table = arrays.pop(key)
        if table.dtype.kind in "fiub" and ((table != 0).sum(axis=1) == 1).all():
            arrays[key] = table.argmax(axis=1)
        else:
            log.warning("Ignoring %s in %s, which has several labels for an image.", key, name)
    return arrays


def _array(stored: np.ndarray | Mapped) -> np.ndarray:
    return stored.array if isinstance(stored, Mapped) else stored


def _without_minus_one(column: Names) -> Names:
    """Treat -1 as no name, since an array of numbers has no other way to say so."""
    if str(UNLABELED) not in column.names:
        return column
    none = column.ids == column.names.index(str(UNLABELED))
    return Names(np.where(none, UNLABELED, column.ids), column.names)
