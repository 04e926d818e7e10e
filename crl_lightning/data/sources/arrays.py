"""Images in `.npz` and `.npy` files, or in an array."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from crl_lightning.data.cache import Mapped
from crl_lightning.data.decode import MAX_PIXELS
from crl_lightning.data.levels import Span, to_rgb, value_span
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
    Stamp,
)
from crl_lightning.errors import require

log = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy")
_CURE = "Save it with numpy.savez(file, images=..., labels=...)."
# The names of images and their labels: ours, MedMNIST's and Keras's.
_PAIRS = {"images": ("labels", None)}
_PAIRS_BY_SPLIT = {
    images.format(name): (labels.format(name), split)
    for name, split in SPLIT_NAMES.items()
    for images, labels in (("{}_images", "{}_labels"), ("x_{}", "y_{}"))
}
_MAX_CHANNELS = 4


class Arrays(Items):
    """The images [N, H, W] or [N, H, W, C] of `stored`, with `span` from black to white."""

    slow = False

    def __init__(self, stored: np.ndarray | Mapped, span: Span, stamp: Stamp | None = None) -> None:
        self._stored, self._span, self._stamp = stored, span, stamp

    def __len__(self) -> int:
        return self._stored.shape[0]

    def read(self, index: int) -> np.ndarray:
        return to_rgb(channels_last(_array(self._stored)[index]), self._span)

    def stamp(self, index: int) -> Stamp | None:
        return self._stamp and self._stamp.part(index, self._stamp.size // len(self))


def channels_last(image: np.ndarray) -> np.ndarray:
    """[H, W] or [H, W, C], from those or from [C, H, W]."""
    if image.ndim == 3 and image.shape[0] <= _MAX_CHANNELS < image.shape[2]:
        image = image.transpose(1, 2, 0)
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > _MAX_CHANNELS:
        raise ValueError(f"shape {list(image.shape)} is not an image with 1 to 4 channels")
    return image


def warn_if_stretched(name: object, span: Span) -> None:
    """Say so where values have no usual range, since another source would be scaled otherwise."""
    if span[0] or span[1] not in (1, 255, 4095, 65535):
        log.warning(
            "%s has values in no usual range; taking %g as black and %g as white.", name, *span
        )


def list_arrays(path: Path) -> Listing:
    """An `.npz` file, or an `.npy` file with any labels beside it: `labels` for `images`."""
    stamp = Stamp.of(path, path.stat())
    if path.suffix.lower() == ".npy":
        beside, arrays = path.with_name(path.name.replace("images", "labels")), {}
        if beside != path and beside.exists():
            with npz.reading(beside, "Save it with numpy.save."):
                arrays["labels"] = npz.map_npy(beside).array
        with npz.reading(path, _CURE):
            images = npz.map_npy(path)
        return list_array(path, images, arrays, stamp=stamp)
    with npz.open_npz(path, _CURE) as file:
        pairs = _PAIRS if "images" in file else _PAIRS_BY_SPLIT
        names = [name for name in pairs if name in file]
        require(names, f"{path} has no images array, only {file.files[:6]}. {_CURE}")
        known = {*names, *(pairs[name][0] for name in names), "classes", "groups", "split"}
        unknown = [name for name in file.files if name not in known]
        if unknown:
            log.warning("Ignoring %s in %s. Labels must be named `labels`.", unknown[:6], path)
        arrays = {
            name: npz.load_member(path, file, name, _CURE)
            for name in known.intersection(file.files).difference(names)
        }
        parts = {}
        for place, name in enumerate(names):
            labels, split = pairs[name]
            stored = npz.map_member(path, file, name, _CURE)
            parts[name] = list_array(path, stored, arrays, labels, stamp.part(place, stamp.size))
            if split is not None:
                parts[name].splits[:] = split
    return join(parts)


def list_array(
    name: Path,
    stored: np.ndarray | Mapped,
    arrays: Mapping[str, np.ndarray],
    labels: str = "labels",
    stamp: Stamp | None = None,
) -> Listing:
    """The images of one array, with the columns that `arrays` holds."""
    images = _array(stored)
    shape = images.shape[1:]
    require(
        images.dtype.kind in "fiub"
        and images.size
        and (
            (len(shape) == 2 and min(shape) > _MAX_CHANNELS)  # [H, W, 3] is one image, not many
            or (len(shape) == 3 and min(shape[0], shape[2]) <= _MAX_CHANNELS)
        ),
        f"{name}: the images are {images.dtype.name} of shape {list(images.shape)}. "
        "Give numbers of shape [N, H, W] or [N, H, W, C], with 1 to 4 channels.",
    )
    require(
        np.prod(channels_last(images[0]).shape[:2]) <= MAX_PIXELS,
        f"{name}: the images are over the limit of {MAX_PIXELS / 1e6:.0f} million pixels. "
        "Tile them.",
    )
    columns = Columns(name, arrays, len(images), "images")
    span = value_span(images)
    warn_if_stretched(name, span)
    return Listing(
        Arrays(stored, span, stamp),
        _without_minus_one(columns.labels(labels)),
        columns.splits(),
        Groups.of(_without_minus_one(columns.names("groups"))),
    )


def _array(stored: np.ndarray | Mapped) -> np.ndarray:
    return stored.array if isinstance(stored, Mapped) else stored


def _without_minus_one(column: Names) -> Names:
    """-1 is how an array of numbers says "none"."""
    if str(UNLABELED) not in column.names:
        return column
    none = column.ids == column.names.index(str(UNLABELED))
    return Names(np.where(none, UNLABELED, column.ids), column.names)
