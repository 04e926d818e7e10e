"""Random access to a source's pixels."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from crl_lightning.data.decode import decode
from crl_lightning.data.parallel import local_ranks, parallel_map
from crl_lightning.errors import UserError

MEMORY_BUDGET = 2 * 2**30  # bytes of decoded pixels that one node keeps for one purpose
_PRELOAD_CHUNK = 64


@dataclass(frozen=True)
class Images:
    """N readable images.

    `paths` is one array of bytes, since forked workers would copy a list of strings as they read
    it. `sizes` [N, 2] holds heights and widths. Small images of one size are kept in `pixels`.
    """

    root: Path
    paths: np.ndarray | None
    sizes: np.ndarray
    pixels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, row: int) -> str:
        """The absolute path of an image that came from a file."""
        assert self.paths is not None
        return os.path.normpath(os.path.join(self.root, os.fsdecode(self.paths[row])))

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        """One RGB image, perhaps reduced to no less than `at_least` pixels a side."""
        if self.pixels is not None:
            return Image.fromarray(self.pixels[row])
        try:
            return decode(os.fsencode(self.path(row)), at_least)[0]
        except OSError as error:
            raise UserError(
                f"{self.path(row)} was readable at the start and is no longer: {error}. "
                "Restore it and run the same command again."
            ) from error

    def typical_side(self) -> int:
        """The median of the shorter sides."""
        return int(np.median(self.sizes.min(axis=1)))


def central_square(image: Image.Image, side: int) -> np.ndarray:
    """The view used for scoring: the largest central square, resized with antialiasing."""
    return np.asarray(ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR))


class Squares:
    """Images at one size: their central squares or, with `whole`, all of each squeezed to fit."""

    def __init__(self, images: Images, side: int, whole: bool = False) -> None:
        self.images, self.side, self.whole = images, side, whole
        native = images.pixels is not None and (whole or images.pixels.shape[1:3] == (side, side))
        self._stored = images.pixels if native else None

    @property
    def in_memory(self) -> bool:
        """Whether loading is only a copy."""
        return self._stored is not None

    def load(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [len(rows), H, W, 3]."""
        if self._stored is not None:
            return self._stored[rows]
        batch = np.empty((len(rows), self.side, self.side, 3), np.uint8)
        for place, row in enumerate(rows):
            if self.whole:
                image = self.images.open(row, self.side)
                image = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
                batch[place] = np.asarray(image)
            else:  # the margin keeps a JPEG's features close to those of the same picture as PNG
                batch[place] = central_square(self.images.open(row, 2 * self.side), self.side)
        return batch

    def fits_in_memory(self) -> bool:
        """Whether every rank of the node can keep its own copy."""
        return len(self.images) * self.side**2 * 3 * local_ranks() <= MEMORY_BUDGET

    def preload(self, rows: np.ndarray) -> None:
        """Decode `rows` once; from then on, only they may be loaded."""
        if self._stored is None:
            stored = np.zeros((len(self.images), self.side, self.side, 3), np.uint8)
            chunks = np.array_split(rows, max(1, len(rows) // _PRELOAD_CHUNK))
            for chunk, batch in zip(chunks, parallel_map(self.load, chunks), strict=True):
                stored[chunk] = batch
            self._stored = stored
