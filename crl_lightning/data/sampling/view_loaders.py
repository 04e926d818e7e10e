"""How sampled rows become views: the host's share, which ends in uint8, and the device's."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.augment.geometry import resize_into
from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data.decoding.levels import EIGHT_BITS, to_rgb
from crl_lightning.data.decoding.store import Squares, Store, reduced
from crl_lightning.data.indexing.images import Images, central_square
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.sources.listing import Groups
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError
from crl_lightning.networks import to_float

_WHOLE_SIDE = 128  # up to here, a whole image is little more to send than its crops
_DEVICE_SHARE = 0.1
_REPLACEMENTS = 30


class ImageBatch(NamedTuple):
    """What travels to the device: uint8 `images` for `rows` [M], and the views' `keys` [V, M].

    `skipped` names the unreadable images whose examples were replaced. For text, `images` holds
    the views' ids, [V * M, L].
    """

    images: Tensor
    rows: Tensor
    keys: Tensor
    skipped: list[str]

    def parts(self, count: int) -> Iterator[ImageBatch]:
        """The batch in pieces of `count` rows, each with all of its views."""
        images = self.images.unflatten(0, (len(self.images) // len(self.rows), len(self.rows)))
        for first in range(0, len(self.rows), count):
            own = slice(first, first + count)
            yield ImageBatch(images[:, own].flatten(0, 1), self.rows[own], self.keys[:, own], [])


class Examples(NamedTuple):
    """The `rows` that a sampler draws from, with every row's hash and any `groups`."""

    rows: np.ndarray
    hashes: np.ndarray
    groups: Groups | None


class ViewLoader:
    """`store` holds the part of the host's work that can be done once and kept.

    A view has about `volume` pixels or tokens.
    """

    noun, largest_batch = "images", Images.largest_batch
    crops_on_host = True
    made_in_parts = True  # whether a large batch's views must be made a chunk at a time
    views: StandardViews | None = None

    def __init__(self, store: Store, image_size: int) -> None:
        self.store, self.image_size = store, image_size
        self.volume = image_size**2
        self._unreadable: dict[int, str] = {}

    @property
    def in_memory(self) -> bool:
        """Whether loading is only a copy."""
        return self.store.in_memory

    @property
    def decodes(self) -> bool:
        """Whether each epoch decodes the inputs again."""
        return not (self.in_memory or self.store.is_cached)

    @property
    def place(self) -> str:
        """Where the inputs are, in words."""
        return f"images {self.store.place}"

    @property
    def view_bytes(self) -> int:
        """The most that one view takes on the device."""
        return 12 * self.volume

    def examples(self, rows: np.ndarray, hashes: np.ndarray, groups: Groups | None) -> Examples:
        """What training draws from, given the catalogue's `rows` that it may use."""
        return Examples(rows, hashes, groups)

    def shown(self, views: Tensor) -> Any:
        """Views [slots, N, ...] as the report takes them."""
        return views.cpu()

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """uint8 images for `rows` [M], whose V views have `keys` [V, M]."""
        raise NotImplementedError

    def sent(self, batch: ImageBatch, device: torch.device) -> ImageBatch:
        """Return the batch where `on_device` takes it."""
        images, rows, keys = (to_device(part, device) for part in batch[:3])
        return ImageBatch(images, rows, keys, batch.skipped)

    def on_device(self, batch: ImageBatch) -> Tensor:
        """The views, float32 [V * M, 3, S, S] in [0, 1]."""
        return to_float(batch.images)

    def batch_bytes(self, images: int, views: int) -> int:
        """What the host sends for so many images, each in so many views."""
        return images * views * self.image_size**2 * 3

    def keep_on(self, device: torch.device, rows: np.ndarray) -> None:
        """Move `rows` to the training device for good, if that helps and they fit."""

    def load(
        self, rows: np.ndarray, keys: np.ndarray, replacements: Callable[[int], np.ndarray]
    ) -> ImageBatch:
        """The batch of N examples, given as `rows` [slots, N] and `keys` [V, slots * N].

        Example n, if one of its images is unreadable, gives way to that of `spares(1)`, then to
        that of `spares(2)`, and so on. So the batch keeps its shape, and a tuple stays whole.
        """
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
                return ImageBatch(images, flat, drawn, sorted(skipped))


class WholeImageLoader(ViewLoader):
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

    def batch_bytes(self, images: int, views: int) -> int:
        return images * int(self.store.sizes[0].prod()) * 3

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self.store.load(rows if self._resident is None else rows[:0])

    def on_device(self, batch: ImageBatch) -> Tensor:
        images = batch.images
        if not len(images):
            resident = cast(Tensor, self._resident)
            images = resident.index_select(0, to_device(batch.rows, resident.device)).to(
                images.device
            )
        if self.views is None:
            return torch.cat([to_float(images)] * len(batch.keys))
        return self.views(images, batch.keys)


class CropLoader(ViewLoader):
    """The host decodes an image once and cuts each view's crop. The device does the rest."""

    views: StandardViews

    def __init__(self, images: Images, views: StandardViews) -> None:
        config, size = views.config, views.image_size
        # At this size even the smallest crop has as many pixels as its view.
        side = config.source_size or size / math.sqrt(config.crop_scale[0])
        super().__init__(reduced(images, side, min(size, side)), size)
        self.views = views

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        sizes, side = torch.from_numpy(self.store.sizes[rows]), self.image_size
        boxes = self.views.boxes(torch.from_numpy(keys), sizes).int().transpose(0, 1).tolist()
        crops = np.empty((*keys.shape, side, side, 3), np.uint8)
        for place, row in enumerate(rows.tolist()):
            pixels = self.store.get(row)
            for view, (top, left, height, width) in enumerate(boxes[place]):
                resize_into(crops[view, place], pixels[top : top + height, left : left + width])
        return crops.reshape(-1, side, side, 3)

    def on_device(self, batch: ImageBatch) -> Tensor:
        return self.views.of_crops(batch.images, batch.keys)


class PipelineLoader(ViewLoader):
    """The host runs the user's pipeline on each image, at its full size unless told otherwise."""

    def __init__(self, images: Images, config: ViewsConfig, image_size: int) -> None:
        side = config.source_size
        super().__init__(reduced(images, side, 1) if side else Store(images), image_size)
        self.pipeline = UserPipeline(config.albumentations)

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        side = self.image_size
        views = np.empty((*keys.shape, side, side, 3), np.uint8)
        for place, row in enumerate(rows.tolist()):
            image = self.store.get(row)
            for index, key in enumerate(keys[:, place].tolist()):
                view = to_rgb(self.pipeline(image.copy(), key), EIGHT_BITS, alpha=True)
                views[index, place] = central_square(view, side)
        return views.reshape(-1, side, side, 3)


def build_view_loader(images: Images, config: ViewsConfig, image_size: int) -> ViewLoader:
    """The feed that `config` asks for. Only the images and the settings decide, not the machine."""
    side = config.side(image_size)
    if not config.enabled:
        return WholeImageLoader(Squares(images, side), side, None)
    if config.albumentations is not None:
        return PipelineLoader(images, config, side)
    views = StandardViews(config.for_size(image_size), side)
    if images.alike_up_to(min(_WHOLE_SIDE, config.source_size or _WHOLE_SIDE)):
        return WholeImageLoader(Store(images), side, views)
    return CropLoader(images, views)
