"""The items that users' data sets give, in their many shapes, as one kind of record."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from crl_lightning.data.decoding.decode import as_shown
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.sources.arrays import channels_last
from crl_lightning.data.sources.files import read_file

_KEYS = (
    ("image", "img", "pixel_values", "jpg", "jpeg", "png", "webp", "path"),
    ("label", "labels", "target", "cls"),
    ("group",),
    ("split",),
)


class Record(NamedTuple):
    """The fields of a data set's item. Missing ones are None."""

    image: Any
    label: Any = None
    group: Any = None
    split: Any = None

    @classmethod
    def of(cls, item: Any) -> Record:
        """Read an image, a pair of an image and a label, or anything with named fields."""
        is_named = isinstance(item, tuple) and hasattr(item, "_fields")
        fields = (
            item._asdict() if is_named else vars(item) if dataclasses.is_dataclass(item) else item
        )
        if isinstance(fields, Mapping):
            found = cls(
                *(next((fields[key] for key in keys if key in fields), None) for keys in _KEYS)
            )
            if found.image is not None:
                return found
            if not is_named:
                raise ValueError(f"an item has no `image`, only {list(fields)[:6]}")
        return cls(*item[:2]) if isinstance(item, tuple | list) else cls(item)

    def content(
        self, profile: bool = True, levels: Levels | None = UNDECIDED
    ) -> bytes | np.ndarray:
        """Return the image as a file's bytes, or as an array [H, W] or [H, W, C] of any type."""
        image = self.image
        if isinstance(image, bytes):
            return image
        if isinstance(image, str | os.PathLike):
            return read_file(image)
        if isinstance(image, Image.Image):
            return as_shown(image, profile, levels)
        if isinstance(image, np.ndarray | torch.Tensor):
            return channels_last(as_numpy(image))
        raise ValueError(f"a {type(image).__name__} is not an image")


def as_numpy(values: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return an array, or a tensor on any device, as a NumPy array."""
    if isinstance(values, np.ndarray):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
