"""Reading every item once: what identifies it, its size, and whether it can be read.

A large source's facts are remembered, so that later commands read only the files that changed.
"""

import hashlib
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crl_lightning.data.decoding import cache, decode
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.near.pictures import DECODED, SIDE, shrink_into, sign
from crl_lightning.data.processes.parallel import parallel_map, processes, runs
from crl_lightning.data.sources.listing import Items, Reading
from crl_lightning.data.splitting.record import SIGNATURE_BYTES
from crl_lightning.files import atomic_write

# A source within both limits is decoded whole. Of a larger one, only the headers are.
DECODED_FILES, DECODED_BYTES = 200_000, 4 * 2**30
REMEMBERED_FILES, _REMEMBERED_BYTES = 5000, 2**27
_SETTLED_NS = 3 * 10**9  # a file could change again within one tick of its file system's clock
_CHUNK, _CHUNK_BYTES, _STAMP_CHUNK = 1024, 2**22, 2**14
_IDENTITY = 5  # columns of the table of facts, which a signature follows


class Facts(NamedTuple):
    """What the scan found, a row for each item. Unreadable and unread items have size zero.

    `hashes` are of the stored bytes, and `pictures` of the pixels where those were `decoded`.
    `contents` are of what the source gives, which a user's transform may have made from those.
    `signatures` are for the search for near copies, which makes those that are zeros here.
    """

    hashes: np.ndarray
    pictures: np.ndarray
    contents: np.ndarray
    sizes: np.ndarray
    signatures: np.ndarray
    problems: dict[int, str]
    decoded: bool


def content_hash(content: bytes | np.ndarray) -> int:
    """Return 64 bits of the content's SHA-256, as a signed integer."""
    digest = hashlib.sha256(content).digest()
    return int.from_bytes(digest[:8], "big", signed=True)


def scan(
    name: str, items: Items, limit: float, thorough: bool = False, signing: bool = False
) -> Facts:
    """Read the source `name`, stopping once more than `limit` items have been unreadable.

    With `thorough`, every image is decoded, however many there are. With `signing`, image files get
    their signatures, which saves reading them again.
    """
    count, started = len(items), time.time_ns()
    chunks = parallel_map(
        partial(_stamps, items), runs(count, _STAMP_CHUNK), "Finding files", processes(items)
    )
    keys, sizes, changed = np.concatenate(list(chunks)).T
    small = count <= DECODED_FILES and sizes.sum() <= DECODED_BYTES
    decoded, stamped = small or thorough, changed != 0
    keys = np.where(stamped, keys, np.arange(count))
    # Links to one file are read once.
    keys, firsts, places, copies = np.unique(keys, True, True, True)
    facts = np.zeros((len(keys), _IDENTITY + SIGNATURE_BYTES // 8), np.int64)
    reasons = dict[int, str]()

    large = stamped.sum() >= REMEMBERED_FILES or sizes.sum() >= _REMEMBERED_BYTES
    kind, version = f"scan {decoded}", f"{decode.VERSION} {items.levels} signed".encode()
    with cache.optional_entry(name, kind, version, large) as path:
        if path:
            recall(path, keys, facts)
        unknown = np.flatnonzero(facts[:, _IDENTITY - 1] == 0)
        unknown = unknown[np.argsort(firsts[unknown])]
        parts = runs(
            len(unknown),
            _CHUNK if stamped.any() else _CHUNK // 8,
            sizes[firsts[unknown]] / _CHUNK_BYTES,
        )
        work = partial(_read, items, decoded, signing, firsts[unknown])
        results = parallel_map(
            work, parts, "Checking images", processes(items, whole_node=bool(path))
        )
        unreadable = 0
        for part, (found, failed) in zip(parts, results, strict=False):
            rows = unknown[part.start : part.stop]
            facts[rows] = found
            reasons |= {int(rows[place]): reason for place, reason in failed.items()}
            unreadable += int(copies[rows[list(failed)]].sum())
            if unreadable > limit:
                break
        if path and len(unknown):
            settled = (changed[firsts] < started - _SETTLED_NS) & stamped[firsts]
            remember(path, np.column_stack([keys, facts])[settled])

    bad = np.flatnonzero(np.isin(places, list(reasons))).tolist()
    problems = {index: reasons[int(places[index])] for index in bad}
    hashes, pictures, contents = (facts[places, column] for column in range(3))
    shapes = facts[places, 3:_IDENTITY].astype(np.int32)
    signatures = facts[places, _IDENTITY:].view(np.int8)
    return Facts(hashes, pictures, contents, shapes, signatures, problems, bool(small))


def _stamps(items: Items, indices: range) -> np.ndarray:
    stamps: list[tuple[int, int, int]] = []
    for index in indices:
        try:
            stamps.append(items.stamp(index) or (0, 0, 0))
        except OSError, ValueError:  # reading it will say why
            stamps.append((0, 0, 0))
    return np.array(stamps, np.int64)


def _read(
    items: Items, decoded: bool, signing: bool, indices: np.ndarray, part: range
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each item's hashes, size and signature, and why any item was unreadable."""
    facts, failed = [], {}
    chosen = indices[part.start : part.stop].tolist()
    small = np.zeros((len(chosen), SIDE, SIDE, 3), np.uint8)
    items.announce(chosen)
    for place, index in enumerate(chosen):
        try:
            thumbnail = small[place] if signing else None
            facts.append(_identify(items.examine(index), decoded, items.levels, thumbnail))
        except Exception as error:  # decoders and users' data sets raise many kinds
            facts.append((0,) * _IDENTITY)
            failed[place] = decode.explain(error)
    signed = sign(small) if small.any() else np.zeros((len(chosen), SIGNATURE_BYTES), np.int8)
    return np.hstack([np.array(facts, np.int64), signed.view(np.int64)]), failed


def _identify(
    reading: Reading, decoded: bool, levels: Levels | None, thumbnail: np.ndarray | None
) -> tuple[int, ...]:
    """Return an item's three hashes, height and width, and fill in a file's `thumbnail`."""
    content, stored, picture = reading
    of_stored = content_hash(stored)
    of_content = of_stored if content is stored else content_hash(content)
    if isinstance(picture, bytes) and decoded:
        # A copy that lost its profile is a copy.
        pixels = decode.decode(picture, profile=False, levels=levels)
        content, of_picture = pixels if content is picture else content, content_hash(pixels)
    else:
        of_picture = of_stored if picture is stored else of_content
    size = decode.measure(content) if isinstance(content, bytes) else content.shape[:2]
    if thumbnail is not None and isinstance(file := reading.content, bytes):
        with suppress(Exception):  # training names a file that is damaged after its header
            if isinstance(content, bytes) or not decode.is_plain(file, content, DECODED):
                content = decode.decode(file, DECODED, levels=levels)
            shrink_into(thumbnail, content)
    return of_stored, of_picture, of_content, *size


def signature_entry(name: str, levels: Levels | None) -> tuple[str, str, bytes]:
    """Return the cache's key for a source's signatures."""
    return name, "signatures", f"1/{decode.VERSION}{levels!r}".encode()


def recall(path: Path, keys: np.ndarray, facts: np.ndarray) -> None:
    """Fill in the `facts` of those `keys` that the cached table at `path` has."""
    with suppress(OSError, ValueError, EOFError):  # without it, everything is read
        known = np.load(path, allow_pickle=False)
        _, ours, theirs = np.intersect1d(keys, known[:, 0], True, return_indices=True)
        facts[ours] = known[theirs, 1:]


def remember(path: Path, table: np.ndarray) -> None:
    """Keep a table in the cache, if there is room."""
    with suppress(OSError), atomic_write(path) as file:
        np.save(file, table)
