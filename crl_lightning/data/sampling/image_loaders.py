"""The loaders of image views. The host makes uint8 images, and the device finishes the views."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.augment.geometry import resize_into
from crl_lightning.augment.pipeline import user_transform
from crl_lightning.data.decoding.levels import EIGHT_BITS, to_rgb
from crl_lightning.data.decoding.store import Squares, Store, reduced
from crl_lightning.data.indexing.images import Images, central_square
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.sampling.view_loader import HostBatch, ViewLoader
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, require
from crl_lightning.networks import ImageSpec, to_float

_WHOLE_SIDE = 128  # up to here, a whole image is little more to send than its crops
_DEVICE_SHARE = 0.1
_REPLACEMENTS = 30


class ImageLoader(ViewLoader):
    """Makes views of the decoded images in `store`, and replaces those that are unreadable."""

    noun, largest_batch = "images", Images.largest_batch
    crops_on_host = True

    def __init__(self, store: Store, image_size: int) -> None:
        self.store, self.form = store, ImageSpec(image_size)
        self.volume = self.form.pixels
        self.view_bytes = torch.float32.itemsize * math.prod(self.form.shape)
        self._unreadable: dict[int, str] = {}

    @property
    def in_memory(self) -> bool:
        return self.store.in_memory

    @property
    def decodes(self) -> bool:
        return not (self.in_memory or self.store.is_cached)

    @property
    def place(self) -> str:
        return f"images {self.store.place}"

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return uint8 images for `rows` [M], whose V views have `keys` [V, M]."""
        raise NotImplementedError

    def _empty_views(self, keys: np.ndarray) -> np.ndarray:
        channels, height, width = self.form.shape
        return np.empty((*keys.shape, height, width, channels), np.uint8)

    def sent(self, batch: HostBatch, device: torch.device) -> HostBatch:
        images, rows, keys = (to_device(part, device) for part in batch[:3])
        return HostBatch(images, rows, keys, batch.skipped)

    def on_device(self, batch: HostBatch) -> Tensor:
        return to_float(batch.inputs)

    def batch_bytes(self, rows: int, views: int) -> int:
        return rows * views * math.prod(self.form.shape)

    def load(
        self, rows: np.ndarray, keys: np.ndarray, replacements: Callable[[int], np.ndarray]
    ) -> HostBatch:
        rows, tries, skipped = rows.copy(), np.zeros(rows.shape[1], int), set()
        self.store.announce(rows.ravel())
        while True:
            while self._unreadable and (bad := np.isin(rows, list(self._unreadable))).any():
                skipped |= {self._unreadable[row] for row in rows[bad].tolist()}
                for example in np.flatnonzero(bad.any(axis=0)):
                    tries[example] += 1
                    rows[:, example] = replacements(int(tries[example]))[:, example]
                if tries.max() > _REPLACEMENTS:
                    raise UserError(
                        f"Most images of {self.store.images.ledger.name} have become unreadable: "
                        f"{', '.join(sorted(skipped)[:10])}\n"
                        "Restore them and run the same command again."
                    )
            try:
                parts = self.on_host(rows.ravel(), keys), rows.ravel(), keys
            except Unreadable as error:
                self._unreadable[error.row] = str(error)
            else:
                images, flat, drawn = map(torch.from_numpy, parts)
                return HostBatch(images, flat, drawn, sorted(skipped))


class WholeImageLoader(ImageLoader):
    """The host sends images of one size as they are stored, or nothing if the device has them.

    The device makes the `views`. Without those, every view is the stored image.
    """

    crops_on_host = False

    def __init__(self, store: Store, image_size: int, views: StandardViews | None) -> None:
        super().__init__(store, image_size)
        self.views = views
        self._resident: Tensor | None = None

    def keep_on(self, device: torch.device, rows: np.ndarray) -> None:
        pixels = self.store.stacked(rows)
        room = torch.cuda.mem_get_info(device)[0] * _DEVICE_SHARE if device.type == "cuda" else None
        if pixels is not None and (room is None or pixels.nbytes <= room):
            self._resident = torch.from_numpy(pixels).to(device)

    def batch_bytes(self, rows: int, views: int) -> int:
        return rows * int(self.store.sizes[0].prod()) * self.form.channels

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self.store.load(rows if self._resident is None else rows[:0])

    def on_device(self, batch: HostBatch) -> Tensor:
        images = batch.inputs
        if not len(images):
            resident = cast(Tensor, self._resident)
            images = resident.index_select(0, to_device(batch.rows, resident.device)).to(
                images.device
            )
        if self.views is None:
            return torch.cat([to_float(images)] * len(batch.keys))
        return self.views(images, batch.keys)


class CropLoader(ImageLoader):
    """The host decodes an image once and cuts each view's crop. The device does the rest."""

    views: StandardViews

    def __init__(self, images: Images, views: StandardViews) -> None:
        config, size = views.config, views.image_size
        # At this size even the smallest crop has as many pixels as its view.
        side = config.source_size or size / math.sqrt(config.crop_scale[0])
        super().__init__(reduced(images, side, min(size, side)), size)
        self.views = views

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        sizes = torch.from_numpy(self.store.sizes[rows])
        boxes = self.views.boxes(torch.from_numpy(keys), sizes).int().transpose(0, 1).tolist()
        crops = self._empty_views(keys)
        for place, row in enumerate(rows.tolist()):
            pixels = self.store.get(row)
            for view, (top, left, height, width) in enumerate(boxes[place]):
                resize_into(crops[view, place], pixels[top : top + height, left : left + width])
        return crops.reshape(-1, *crops.shape[2:])

    def on_device(self, batch: HostBatch) -> Tensor:
        return self.views.of_crops(batch.inputs, batch.keys)


class TransformLoader(ImageLoader):
    """The host runs the user's transform on each image, shrunk first if `source_size` is given."""

    def __init__(
        self, images: Images, transform: Any, image_size: int, source_size: int | None
    ) -> None:
        store = reduced(images, source_size, 1) if source_size else Store(images)
        super().__init__(store, image_size)
        self.transform = user_transform(transform)

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        views = self._empty_views(keys)
        for place, row in enumerate(rows.tolist()):
            image = self.store.get(row)
            for index, key in enumerate(keys[:, place].tolist()):
                view = to_rgb(self.transform(image.copy(), key), EIGHT_BITS, alpha=True)
                views[index, place] = central_square(view, self.form.size)
        return views.reshape(-1, *views.shape[2:])


def build_image_loader(
    images: Images, config: ViewsConfig, image_size: int, transform: Any = None
) -> ImageLoader:
    """Return the loader for these images and settings. The machine has no part in the choice."""
    side = config.side(image_size)
    require(
        transform is None or (config.enabled and config.albumentations is None),
        "A transform conflicts with views.albumentations and with disabled views. Give only one.",
    )
    if not config.enabled:
        return WholeImageLoader(Squares(images, side), side, None)
    if (transform := config.albumentations if transform is None else transform) is not None:
        return TransformLoader(images, transform, side, config.source_size)
    views = StandardViews(config.for_size(image_size), side)
    if images.alike_up_to(min(_WHOLE_SIDE, config.source_size or _WHOLE_SIDE)):
        return WholeImageLoader(Store(images), side, views)
    return CropLoader(images, views)
