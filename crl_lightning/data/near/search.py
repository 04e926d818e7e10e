"""Searching a run's sources, and the signatures that earlier runs stored, for near copies."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from crl_lightning.data.decoding import cache, decode
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.scan import REMEMBERED_FILES, recall, remember, signature_entry
from crl_lightning.data.near import documents, pictures
from crl_lightning.data.processes.parallel import parallel_map, processes, runs
from crl_lightning.data.splitting.record import SIGNATURE_BYTES, SplitRecord
from crl_lightning.data.splitting.units import link
from crl_lightning.data.text.documents import Documents

_VERSION = f"1/{decode.VERSION}".encode()
_REMEMBERED_VOLUME, _CHUNK, _CHUNK_VOLUME = 2**22, 1024, 2**23  # in pixels or characters


class NearCopies(NamedTuple):
    """The `signatures` of sorted `hashes`, and `pairs` [2, E] of those hashes, the closest first.

    `joined` says which pairs share a unit, if a run has decided that already.
    """

    hashes: np.ndarray
    signatures: np.ndarray
    pairs: np.ndarray
    joined: np.ndarray | None = None

    @classmethod
    def stored_in(cls, record: SplitRecord) -> NearCopies:
        """Return what a run found and joined."""
        return cls(record.hashes, record.signatures, record.hashes[record.near], record.joined)


class _Entries:
    """Has an entry for each distinct input of `data_indexes`, and each signature of `earlier`."""

    def __init__(self, data_indexes: Sequence[DataIndex], earlier: SplitRecord) -> None:
        self.data_indexes, signed = data_indexes, earlier.signatures.any(axis=1)
        self.hashes = np.unique(
            np.concatenate([earlier.hashes[signed], *(c.hashes for c in data_indexes)])
        )
        self.sources, self.rows = np.full((2, len(self.hashes)), -1)
        for source, data_index in enumerate(data_indexes):
            rows = np.flatnonzero(data_index.inputs.sizes.reshape(len(data_index), -1)[:, 0])
            places = np.searchsorted(self.hashes, data_index.hashes[rows])
            self.sources[places], self.rows[places] = source, rows
        self.signatures = np.zeros((len(self.hashes), SIGNATURE_BYTES), np.int8)
        known = np.searchsorted(self.hashes, earlier.hashes[signed])
        self.signatures[known] = earlier.signatures[signed]
        self.new = ~self.signatures.any(axis=1)
        for source, data_index in enumerate(data_indexes):
            if (own := self.new & (self.sources == source)).any():
                self.signatures[own] = _signatures(data_index, self.rows[own])

    def thumbnails(self, entries: np.ndarray) -> np.ndarray:
        small = np.empty((len(entries), pictures.SIDE, pictures.SIDE), np.uint8)
        for source, data_index in enumerate(self.data_indexes):
            if (own := self.sources[entries] == source).any():
                small[own] = _mapped(pictures.thumbnails, data_index, self.rows[entries[own]])
        return small

    def pairs_among(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        signed, asking = self.signatures[entries], self.new[entries]
        if isinstance(self.data_indexes[0].inputs, Documents):
            found, differences = documents.pairs(signed, asking)
        else:
            at_hand = self.sources[entries] >= 0
            found, differences = pictures.pairs(
                signed, asking, at_hand, lambda places: self.thumbnails(entries[places])
            )
        return entries[found], differences

    def pairs(self) -> np.ndarray:
        """Return the pairs of near copies that have a new entry, the closest first."""
        # Equal signatures need no second look, so one entry stands for all: a new one, if any is.
        signed = np.flatnonzero(self.signatures.any(axis=1))
        signed = signed[np.argsort(~self.new[signed], kind="stable")]
        _, firsts, kinds = np.unique(
            self.signatures[signed].view(f"S{SIGNATURE_BYTES}")[:, 0], True, True
        )
        entries, pairs = np.sort(signed[firsts]), np.stack([signed[firsts][kinds], signed])
        pairs = pairs[:, (pairs[0] != pairs[1]) & self.new[pairs[0]]]
        differences = np.zeros(pairs.shape[1])
        while len(entries) > 1 and self.new[entries].any():
            found, apart = self.pairs_among(entries)
            pairs, differences = np.hstack([pairs, found]), np.hstack([differences, apart])
            # A set of copies can fill its members' lists of neighbours, and hide another set.
            sets = link(len(self.hashes), pairs)
            large = entries[np.bincount(sets)[sets[entries]] > pictures.NEIGHBORS]
            large = large[np.argsort(~self.new[large], kind="stable")]
            entries = (
                large[np.unique(sets[large], return_index=True)[1]] if len(apart) else large[:0]
            )
        return pairs[:, np.argsort(differences, kind="stable")]


def find_near_copies(data_indexes: Sequence[DataIndex], earlier: SplitRecord) -> NearCopies:
    """Return the pairs with an input that `earlier` has not searched. A large search is cached."""
    entries = _Entries(data_indexes, earlier)
    version = hashlib.sha256(_VERSION)
    for array in (entries.hashes, entries.signatures, entries.new, entries.sources):
        version.update(array)
    kind = f"near copies {[data_index.name for data_index in data_indexes]} {len(earlier.hashes)}"
    large = int(entries.new.sum()) >= REMEMBERED_FILES
    with cache.optional_entry(data_indexes[0].name, kind, version.digest(), large) as path:
        pairs = None
        if path:
            with suppress(OSError, ValueError, EOFError):  # without it, they are searched for
                pairs = np.load(path, allow_pickle=False)
        if pairs is None:
            pairs = entries.pairs()
            if path:
                remember(path, pairs)
    return NearCopies(entries.hashes, entries.signatures, entries.hashes[pairs])


def _signatures(data_index: DataIndex, rows: np.ndarray) -> np.ndarray:
    """Return the signatures of `rows`. A large source's are cached by content."""
    keys, firsts, places = np.unique(data_index.contents[rows], True, True)
    # The last column tells a flat image from one that has not been read.
    table = np.zeros((len(keys), SIGNATURE_BYTES // 8 + 1), np.int64)
    large = len(rows) >= REMEMBERED_FILES or _volumes(data_index, rows).sum() >= _REMEMBERED_VOLUME
    with cache.optional_entry(*signature_entry(data_index.name, data_index.levels), large) as path:
        if path:
            recall(path, keys, table)
        if (unknown := table[:, -1] == 0).any():
            table[unknown, :-1] = _signed(data_index, rows[firsts[unknown]]).view(np.int64)
            table[:, -1] = 1
            if path:
                remember(path, np.column_stack([keys, table]))
    return table[places, :-1].view(np.int8)


def _signed(data_index: DataIndex, rows: np.ndarray) -> np.ndarray:
    """Return the scan's signatures of `rows`, and read again the inputs that it left unsigned."""
    sign = Documents.sign if isinstance(data_index.inputs, Documents) else pictures.signatures
    known = data_index.inputs.signatures
    signed = np.zeros((len(rows), SIGNATURE_BYTES), np.int8) if known is None else known[rows]
    if (missing := ~signed.any(axis=1)).any():
        signed[missing] = _mapped(sign, data_index, rows[missing])
    return signed


def _volumes(data_index: DataIndex, rows: np.ndarray) -> np.ndarray:
    return data_index.inputs.sizes[rows].reshape(len(rows), -1).prod(axis=1, dtype=np.int64)


def _mapped(
    function: Callable[[Any, np.ndarray], np.ndarray], data_index: DataIndex, rows: np.ndarray
) -> np.ndarray:
    """Return `function` of the `rows`, which are read in their stored order and in parallel."""
    order, inputs = np.argsort(rows), data_index.inputs
    rows = rows[order]
    parts = runs(len(rows), _CHUNK, _volumes(data_index, rows) / _CHUNK_VOLUME)
    chunks = [rows[part.start : part.stop] for part in parts]
    most = 1 if getattr(inputs, "pixels", None) is not None else processes(inputs.items)
    found = parallel_map(partial(function, inputs), chunks, "Looking for copies", most)
    return np.concatenate(list(found))[np.argsort(order)]
