"""How sampled rows become views: the host's share, which ends in uint8, and the device's."""

import math
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data.images import Images, Squares, central_square
from crl_lightning.networks import to_float

_MAX_CANVAS_FACTOR = 2


class ImageBatch(NamedTuple):
    """What travels to the device: uint8 `images`, original `sizes` [M, 2] and `keys` [V, M]."""

    images: Tensor
    sizes: Tensor
    keys: Tensor


class Feed(Protocol):
    """`squares` is the part of the host's work that can be done once and kept, if any."""

    @property
    def squares(self) -> Squares | None: ...

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """uint8 images for `rows` [M], whose V views have `keys` [V, M]."""

    def on_device(self, batch: ImageBatch) -> Tensor:
        """The views, float32 [V * M, 3, S, S] in [0, 1]."""


class StandardFeed:
    """The host sends whole images at one size, and the device crops and recolours them."""

    def __init__(self, images: Images, config: ViewsConfig, image_size: int) -> None:
        self.views = StandardViews(config, image_size)
        smallest_crop = math.sqrt(cast(tuple[float, float], self.views.config.crop_scale)[0])
        needed = math.ceil(image_size * min(1 / smallest_crop, _MAX_CANVAS_FACTOR))
        self.squares = Squares(images, min(needed, int(images.sizes.max())), whole=True)

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self.squares.load(rows)

    def on_device(self, batch: ImageBatch) -> Tensor:
        return self.views(*batch)


class PlainFeed:
    """No augmentation: every view is the image's central square."""

    def __init__(self, images: Images, image_size: int) -> None:
        self.squares = Squares(images, image_size)

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self.squares.load(rows)

    def on_device(self, batch: ImageBatch) -> Tensor:
        return torch.cat([to_float(batch.images)] * len(batch.keys))


class PipelineFeed:
    """The host runs the user's pipeline on each full-size image."""

    squares = None

    def __init__(self, images: Images, pipeline: UserPipeline, image_size: int) -> None:
        self.images, self.pipeline, self.image_size = images, pipeline, image_size

    def on_host(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        side = self.image_size
        views = np.empty((*keys.shape, side, side, 3), np.uint8)
        for place, row in enumerate(rows):
            image = np.asarray(self.images.open(row))
            for index, key in enumerate(keys[:, place].tolist()):
                view = self.pipeline(image.copy(), key)
                if view.shape != (side, side, 3):
                    view = view[..., 0] if view.shape[2:] == (1,) else view
                    view = central_square(Image.fromarray(view).convert("RGB"), side)
                views[index, place] = view
        return views.reshape(-1, side, side, 3)

    def on_device(self, batch: ImageBatch) -> Tensor:
        return to_float(batch.images)


def build_feed(images: Images, config: ViewsConfig, image_size: int) -> Feed:
    """The feed that `config` asks for."""
    if not config.enabled:
        return PlainFeed(images, image_size)
    if config.albumentations is not None:
        return PipelineFeed(images, UserPipeline(config.albumentations), image_size)
    return StandardFeed(images, config, image_size)
