"""An encoder's features in the node's cache, where later commands and other runs find them."""

import secrets
from pathlib import Path

import numpy as np
import torch

from crl_lightning.data.decoding import cache, decode
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.processes.parallel import local_ranks
from crl_lightning.distributed import gather_objects, rank
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.saved import has_room, read_tensors, write_tensors


class FeatureCache:
    """Blocks of features, each under the content hashes of its inputs, so files may move.

    `key` must change with whatever changes the encoder's output. A block that cannot be written or
    read is only computed again. Every rank must call `features`.
    """

    keeps_quick_passes = True

    def __init__(self, key: str, data_index: DataIndex, rows: np.ndarray) -> None:
        self.data_index, self.rows = data_index, rows
        kind = f"features {key} {decode.VERSION} {data_index.levels if data_index.deep else ''}"
        with cache.optional_entry("features", kind, b"", large=True) as path:
            self.folder: Path | None = path

    def features(self, name: str) -> list[Features]:
        """Return this rank's share of the cached features of the wanted rows."""
        contents = self.data_index.contents[self.rows]
        paths = sorted(self.folder.glob("*.pt")) if self.folder else []
        read = map(read_tensors, paths[rank() % local_ranks() :: local_ranks()])
        blocks = [(values, hashes.numpy()) for values, hashes in filter(None, read)]
        hashes = np.concatenate([contents[:0], *(hashes for _, hashes in blocks)])
        # Jobs that ran at once, and nodes that share a cache, can hold an input twice.
        known, firsts = np.unique(hashes, return_index=True)
        offers = gather_objects(np.isin(contents, known))
        taken = offers[rank()] & ~np.any(offers[: rank()], axis=0)
        places = firsts[np.searchsorted(known, contents[taken])]
        order = np.argsort(places, kind="stable")
        places, rows, found, start = places[order], self.rows[taken][order], [], 0
        for values, _ in blocks:
            own = slice(*np.searchsorted(places, [start, start + len(values)]))
            labels, numbers = map(torch.from_numpy, (self.data_index.labels[rows[own]], rows[own]))
            found += [Features(values[places[own] - start], labels, numbers)] * bool(len(numbers))
            start += len(values)
        return found

    def add_features(self, name: str, block: Features) -> None:
        """Keep a block of this rank's features, if the disk has ample room. No other rank waits."""
        if self.folder is not None and has_room(self.folder.parent, block.values.nbytes):
            hashes = torch.from_numpy(self.data_index.contents[block.rows.numpy()])
            write_tensors(
                self.folder / f"{secrets.token_hex(8)}.pt", [block.values.clone(), hashes]
            )
