"""Random access to a source's pixels."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from crl_lightning.data.decode import Size, as_shown, decode, explain
from crl_lightning.data.sources.listing import Items
from crl_lightning.data.unreadable import Ledger, Unreadable
from crl_lightning.networks import to_float


@dataclass(frozen=True)
class Images:
    """The N images of a source that the scan could read: row i is `items`' `indices[i]`.

    `sizes` [N, 2] holds heights and widths. Small images of one size are kept in `pixels`.
    """

    items: Items
    indices: np.ndarray
    sizes: np.ndarray
    ledger: Ledger
    pixels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def name(self, row: int) -> str:
        """What to call an image in a message."""
        return self.items.name(self.indices.item(row))

    def path(self, row: int) -> str | None:
        """The absolute path of an image that came from a file."""
        return self.items.path(self.indices.item(row))

    def open(self, row: int, at_least: Size | None = None) -> np.ndarray:
        """uint8 [H, W, 3], perhaps reduced to no less than `at_least`. It must not be changed."""
        if self.pixels is not None:
            return self.pixels[row]
        try:
            content = self.items.read(self.indices.item(row))
            return decode(content, at_least) if isinstance(content, bytes) else content
        except Exception as error:  # decoders and users' data sets raise many kinds
            raise Unreadable(f"{self.name(row)} ({explain(error)})", row) from error

    def typical_side(self) -> int:
        """The median of the shorter sides."""
        return int(np.median(self.sizes.min(axis=1)))

    def alike_up_to(self, side: int) -> bool:
        """Whether all have one size, no larger than `side`."""
        return bool(self.sizes.max() <= side and (self.sizes == self.sizes[0]).all())


def central_square(pixels: np.ndarray, side: int) -> np.ndarray:
    """The view used for scoring: the largest central square, resized with antialiasing."""
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.asarray(
        ImageOps.fit(Image.fromarray(pixels), (side, side), Image.Resampling.BILINEAR)
    )


def decoded_for(side: int) -> Size:
    """The least size to decode for that view. The margin keeps a JPEG's features near a PNG's."""
    return 2 * side, 2 * side


@dataclass(frozen=True)
class ScoringTransform:
    """A PIL image or a file's path -> that view as float32 [3, `side`, `side`] in [0, 1]."""

    side: int

    def __call__(self, image: Image.Image | str | os.PathLike[str]) -> torch.Tensor:
        if isinstance(image, Image.Image):
            pixels = as_shown(image)
        else:
            pixels = decode(Path(image).read_bytes(), decoded_for(self.side))
        return to_float(torch.tensor(central_square(pixels, self.side)[None]))[0].contiguous()
