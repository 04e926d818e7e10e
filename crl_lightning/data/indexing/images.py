"""Random access to a source's pixels."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from crl_lightning.data.decoding.decode import Size, as_shown, decode, explain
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.indexing.scan import content_hash
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.errors import UserError
from crl_lightning.networks import ImageSpec, to_float
from crl_lightning.networks.backbones import LINEAR, library_model

_SMALLEST_SIZE, _LARGEST, _LINEAR_SIZES = 16, {"cpu": 64, "cuda": 224, "mps": 224}, (4, 128)
_LEAST_ENLARGED, _USUAL = 96, 224


@dataclass(frozen=True)
class Images(Inputs):
    """The N images of a source that the scan could read.

    `sizes` [N, 2] holds heights and widths. Small images of one size are kept in `pixels`.
    `contents` [N] holds the scan's hashes, by which a later change is noticed.
    """

    pixels: np.ndarray | None = None
    contents: np.ndarray | None = None

    @property
    def at_hand(self) -> bool:
        return self.pixels is not None

    def usual_size(self, encoder: str, device: str, asked: int | None) -> int:
        """Return the images' own size within limits, or one nearer to the encoder's own."""
        if asked:
            return asked
        least, most = _LINEAR_SIZES if encoder == LINEAR else (_SMALLEST_SIZE, _LARGEST[device])
        size, model = min(max(self.typical_side(), least), most), library_model(encoder)
        if model is None or (own := model.own_size()) is None:
            return max(size, model.smallest_size() if model else 0)
        # Enlarging helps a pretrained encoder at first, but its cost grows with the square.
        side = self.typical_side()
        enough = (
            min(max(2 * side, _LEAST_ENLARGED), _USUAL) if device == "cpu" else max(side, _USUAL)
        )
        step = model.size_step()
        return (
            min(own, max(step * math.ceil(enough / step), model.smallest_size())) if step else own
        )

    def volume(self, rows: np.ndarray, form: ImageSpec) -> int:
        return len(rows) * form.pixels

    def open(self, row: int, at_least: Size | None = None) -> np.ndarray:
        """Return read-only uint8 [H, W, 3], perhaps reduced to no less than `at_least`."""
        if self.pixels is not None:
            return self.pixels[row]
        try:
            content = self.items.read(self.indices.item(row))
            levels = self.items.levels
            pixels = (
                decode(content, at_least, True, levels) if isinstance(content, bytes) else content
            )
        except Exception as error:  # decoders and users' data sets raise many kinds
            raise Unreadable(f"{self.name(row)} ({explain(error)})", row) from error
        if self.contents is not None and content_hash(content) != self.contents[row]:
            raise UserError(
                f"{self.name(row)} has changed since this command began. Restore it, and run the "
                "command again."
            )
        return pixels

    def typical_side(self) -> int:
        """Return the median of the shorter sides."""
        return int(np.median(self.sizes.min(axis=1)))

    def alike_up_to(self, side: int) -> bool:
        """Return whether all the images have one size, no larger than `side`."""
        return bool(self.sizes.max() <= side and (self.sizes == self.sizes[0]).all())


def central_square(pixels: np.ndarray, side: int) -> np.ndarray:
    """Return the view for scoring: the largest central square, resized with antialiasing."""
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.asarray(
        ImageOps.fit(Image.fromarray(pixels), (side, side), Image.Resampling.BILINEAR)
    )


def decoded_for(side: int) -> Size:
    """Return the least size to decode for scoring. The margin keeps JPEG features near PNG's."""
    return 2 * side, 2 * side


@dataclass(frozen=True)
class ScoringTransform:
    """Converts a PIL image or a file's path to its central square, [3, S, S] in [0, 1]."""

    side: int
    levels: Levels | None = UNDECIDED

    def __call__(self, image: Image.Image | str | os.PathLike[str]) -> torch.Tensor:
        if isinstance(image, Image.Image):
            pixels = as_shown(image, levels=self.levels)
        else:
            pixels = decode(Path(image).read_bytes(), decoded_for(self.side), levels=self.levels)
        return to_float(torch.tensor(central_square(pixels, self.side)[None]))[0].contiguous()
