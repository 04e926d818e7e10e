"""Reading every listed file once: its content hash, its size, and whether it decodes."""

import hashlib
import io
import logging
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.data.decode import decode
from crl_lightning.data.images import MEMORY_BUDGET, Images
from crl_lightning.data.listing import Listing
from crl_lightning.data.parallel import parallel_map
from crl_lightning.errors import UserError

log = logging.getLogger(__name__)

_TOLERATED_COUNT, _TOLERATED_SHARE = 10, 0.01
_NAMED = 10
_CHUNK = 128


class _File(NamedTuple):
    hash: int
    size: tuple[int, int]
    pixels: np.ndarray | None


def content_hash(content: bytes) -> int:
    """64 bits of SHA-256, as a signed integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big", signed=True)


def scan(listing: Listing) -> tuple[Images, np.ndarray, np.ndarray]:
    """The readable images, their content hashes, and their rows in `listing`."""
    count = len(listing.paths)
    paths = np.array([os.fsencode(path) for path in listing.paths])
    hashes, sizes = np.zeros(count, np.int64), np.zeros((count, 2), np.int32)
    pixels: np.ndarray | None = None
    problems: list[str] = []
    read = partial(_read_chunk, listing.root, MEMORY_BUDGET // count)
    chunks = np.array_split(paths, max(1, count // _CHUNK))
    for row, file in enumerate(file for chunk in parallel_map(read, chunks) for file in chunk):
        if isinstance(file, str):
            problems.append(f"{listing.paths[row]} ({file})")
            if len(problems) > max(_TOLERATED_COUNT, _TOLERATED_SHARE * count):
                break
            continue
        hashes[row], sizes[row] = file.hash, file.size
        place = row - len(problems)
        if place == 0 and file.pixels is not None:
            pixels = np.empty((count, *file.pixels.shape), np.uint8)
        if pixels is not None and file.pixels is not None and file.pixels.shape == pixels.shape[1:]:
            pixels[place] = file.pixels
        else:
            pixels = None

    named = ", ".join(problems[:_NAMED]) + (", ..." if len(problems) > _NAMED else "")
    if len(problems) == count or len(problems) > max(_TOLERATED_COUNT, _TOLERATED_SHARE * count):
        raise UserError(
            f"At least {len(problems)} of the {count} images under {listing.root} are unreadable: "
            f"{named}. Repair or remove them."
        )
    if problems:
        log.warning(
            "Skipping %d unreadable of %d images: %s", len(problems), count, ", ".join(problems)
        )
    rows = np.flatnonzero(sizes[:, 0])
    kept = None if pixels is None else pixels[: len(rows)]
    return Images(listing.root, paths[rows], sizes[rows], kept), hashes[rows], rows


def _read_chunk(root: Path, keep_bytes: int, paths: np.ndarray) -> list[_File | str]:
    return [_read(os.path.join(os.fsencode(root), path), keep_bytes) for path in paths]


def _read(path: bytes, keep_bytes: int) -> _File | str:
    """The file's facts, with its pixels if it is small, or else why it cannot be read."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        image, (height, width) = decode(io.BytesIO(content), at_least=SMALL_IMAGE_SIZE)
    except UnidentifiedImageError:
        return "not an image" if content else "empty"
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        return getattr(error, "strerror", None) or str(error)
    small = max(height, width) <= SMALL_IMAGE_SIZE and height * width * 3 <= keep_bytes
    return _File(content_hash(content), (height, width), np.asarray(image) if small else None)
