"""Images as training needs them: decoded on demand, kept in memory, or mapped from the cache.

The pixels are the same in all three, so where they are kept never changes a run.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from crl_lightning.augment.geometry import resize_into
from crl_lightning.data.decoding import cache, decode
from crl_lightning.data.indexing.images import Images, central_square, decoded_for
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.processes.parallel import parallel_map, processes, runs

log = logging.getLogger(__name__)

_CHUNK, _CHUNK_PIXELS = 1024, 2**22
_SECONDS_PER_SYNC = 2


class Store:
    """Gives each of `images`, uncropped, at its entry of `sizes` [N, 2], by default its own.

    `recipe` says how the sizes were chosen. The cache keeps one version for each.
    """

    def __init__(self, images: Images, sizes: np.ndarray | None = None, recipe: str = "") -> None:
        self.images, self.sizes = images, images.sizes if sizes is None else sizes
        # A byte for each image, set if it is kept, and then all their pixels.
        self._kept: np.ndarray | cache.Mapped | None = None
        self._starts: np.ndarray
        self.is_full_size = np.array_equal(self.sizes, images.sizes)
        self._recipe = "whole" if self.is_full_size else recipe
        self._native = self.is_full_size and images.pixels is not None

    @property
    def nbytes(self) -> int:
        """The bytes needed to keep all the images."""
        return len(self.sizes) + 3 * int(self.sizes.prod(axis=1, dtype=np.int64).sum())

    @property
    def place(self) -> str:
        """Where the images are, in words."""
        if self.is_cached:
            return f"cached in {cache.folder()}"
        return "in memory" if self.in_memory else "read from their source"

    @property
    def is_cached(self) -> bool:
        """Whether the decoded images are on the disk."""
        return isinstance(self._kept, cache.Mapped)

    @property
    def in_memory(self) -> bool:
        """Whether loading a batch only copies memory."""
        return self._native or isinstance(self._kept, np.ndarray)

    def decode(self, row: int) -> np.ndarray:
        """Decode and resize one image from its source."""
        size = height, width = tuple(self.sizes[row].tolist())
        pixels = self.images.open(row, (height, width))
        if pixels.shape[:2] == size:
            return pixels
        resized = np.empty((height, width, 3), np.uint8)
        resize_into(resized, pixels)
        return resized

    def announce(self, rows: np.ndarray) -> None:
        """Ask the disk to prefetch `rows`, if they are about to be decoded."""
        if self._kept is None and self.images.pixels is None:
            self.images.items.announce(self.images.indices[rows].tolist())

    def get(self, row: int) -> np.ndarray:
        """Return one image as uint8 [H, W, 3]. The caller must not change it."""
        kept = self._kept.array if isinstance(self._kept, cache.Mapped) else self._kept
        if kept is None or not kept[row]:
            return self.decode(row)
        start, end = self._starts[row : row + 2].tolist()
        return kept[start:end].reshape(self.sizes.item(row, 0), -1, 3)

    def load(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` as uint8 [N, H, W, 3]. All the images must have one size."""
        if self._native and self.images.pixels is not None:
            return self.images.pixels[rows]
        batch = np.empty((len(rows), *self.sizes[0], 3), np.uint8)
        for place, row in enumerate(rows.tolist()):
            batch[place] = self.get(row)
        return batch

    def stacked(self, rows: np.ndarray) -> np.ndarray | None:
        """Return all the images, of one size, as one array, if `rows` are in memory."""
        if self._native:
            return self.images.pixels
        if isinstance(self._kept, np.ndarray) and self._kept[rows].all():
            return self._kept[len(self.sizes) :].reshape(-1, *self.sizes[0], 3)
        return None

    def keep_in_memory(self, rows: np.ndarray) -> None:
        """Decode `rows` once."""
        self._lay_out()
        kept = np.zeros(self.nbytes, np.uint8)
        for row, pixels in self._decoded(rows, "Decoding images", whole_node=False):
            kept[self._starts[row] : self._starts[row + 1]], kept[row] = pixels, True
        self._kept = kept

    def keep_on_disk(self, source: str, hashes: np.ndarray, build: bool = True) -> bool:
        """Map the node's cache of these images, which have `hashes`. Returns whether there is one.

        With `build`, whatever it lacks is added first. Otherwise it must be there already.
        """
        self._lay_out()
        decoding = f"{decode.VERSION} {self.images.items.levels}".encode()
        version = decoding + hashes.tobytes() + self.sizes.tobytes()
        if not build and not cache.has_entry(source, self._recipe, version):
            return False
        try:
            with cache.entry(source, self._recipe, version) as path:
                if build:
                    self._fill(path)
                with cache.writing():
                    if path.stat().st_size != self.nbytes:
                        return False
                    self._kept = cache.Mapped(path, 0, np.dtype(np.uint8), (self.nbytes,))
        except cache.CacheError as error:
            log.warning("Going on without a cache of the images. %s", error)
        return self._kept is not None

    def _lay_out(self) -> None:
        lengths = 3 * self.sizes.prod(axis=1, dtype=np.int64)
        self._starts = np.cumsum(np.append(len(lengths), lengths))

    def _fill(self, path: Path) -> None:
        """Write the images that `path` lacks. A mark reaches the disk only after its pixels."""
        marks = np.zeros(len(self.sizes), np.uint8)
        try:
            with cache.writing():
                if path.exists() and path.stat().st_size == self.nbytes:
                    marks = np.fromfile(path, np.uint8, len(marks))
                else:
                    path.write_bytes(b"")
            missing = np.flatnonzero(marks == 0)
            if not len(missing):
                return
            cache.check_room(int(np.diff(self._starts)[missing].sum()))
            title = f"Caching {len(missing):,} images ({self.nbytes / 1e9:,.1f} GB in all)"
            with cache.writing(), path.open("r+b") as file:

                def sync() -> None:
                    file.flush()
                    os.fsync(file.fileno())
                    file.seek(0)
                    file.write(marks.data)
                    file.flush()

                file.truncate(self.nbytes)
                due = time.monotonic() + _SECONDS_PER_SYNC
                for row, pixels in self._decoded(missing, title, whole_node=True, always=True):
                    file.seek(self._starts[row])
                    file.write(pixels.data)
                    marks[row] = True
                    if time.monotonic() > due:
                        sync()
                        due = time.monotonic() + _SECONDS_PER_SYNC
                sync()
        except cache.CacheError:
            with suppress(OSError):  # checkpoints need the room more
                path.unlink()
            raise

    def _decoded(
        self, rows: np.ndarray, title: str, whole_node: bool, always: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each readable row with its flat pixels. Unreadable ones are reported on use."""
        costs = self.images.sizes[rows].prod(axis=1, dtype=np.int64) / _CHUNK_PIXELS
        chunks = [rows[part.start : part.stop] for part in runs(len(rows), _CHUNK, costs)]
        most = processes(self.images.items, whole_node)
        for done, block in parallel_map(self._decode_all, chunks, title, most, always):
            ends = np.cumsum(self._starts[done + 1] - self._starts[done])
            yield from zip(done.tolist(), np.split(block, ends), strict=False)

    def _decode_all(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        decoded = {}
        self.announce(rows)
        for row in rows.tolist():
            with suppress(Unreadable):
                decoded[row] = self.decode(row).ravel()
        return np.array(list(decoded), int), np.concatenate(
            [np.zeros(0, np.uint8), *decoded.values()]
        )


class Squares(Store):
    """The images' central squares at one size."""

    def __init__(self, images: Images, side: int) -> None:
        super().__init__(
            images, np.broadcast_to(np.int32(side), images.sizes.shape), f"squares {side}"
        )
        self.side = side

    def cuts(self, rows: np.ndarray, size: int) -> list[int]:
        """Return where each batch of `size` rows starts."""
        return list(range(0, len(rows), size))

    def decode(self, row: int) -> np.ndarray:
        return central_square(self.images.open(row, decoded_for(self.side)), self.side)


def reduced(images: Images, side: float, shortest: float) -> Store:
    """Return a store that shrinks images to `side` squared pixels, and no side below `shortest`."""
    sizes = images.sizes.astype(float)
    scale = np.maximum(side / np.sqrt(sizes.prod(axis=1)), shortest / sizes.min(axis=1))
    sizes = np.ceil(sizes * scale.clip(max=1)[:, None]).astype(np.int32)
    return Store(images, sizes, f"reduced {side} {shortest}")
