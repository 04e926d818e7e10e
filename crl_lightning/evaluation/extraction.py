"""Encoding a labelled set once, with each rank keeping the features that it made."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch

from crl_lightning.data.decoding.on_disk import allocate
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.modules.labeled import LabeledBatch, rows_of_this_rank, scoring_loader
from crl_lightning.data.processes.progress import shown_once
from crl_lightning.distributed import gather_objects, world_size
from crl_lightning.errors import Diverged
from crl_lightning.evaluation.feature_cache import FeatureCache
from crl_lightning.evaluation.features import Features, encode
from crl_lightning.evaluation.saved import SavedScoring
from crl_lightning.networks import Encoder, InputSpec

SECONDS_PER_SAVE = 20.0


class Extraction:
    """Collects this rank's features of up to `count` examples, on the CPU."""

    def __init__(self, count: int, width: int) -> None:
        numbers = torch.empty(2, count, dtype=torch.long)
        self._room = allocate(count, width), *numbers
        self.filled, self._finite = 0, True

    def add(self, features: Features) -> None:
        """Keep these features. No other rank takes part."""
        end = self.filled + len(features.rows)
        for room, part in zip(self._room, features[:3], strict=True):
            room[self.filled : end] = part
        self._finite &= bool(self._room[0][self.filled : end].isfinite().all())
        self.filled = end

    def since(self, start: int) -> Features:
        """Return what was added after the first `start` entries."""
        return Features(*(room[start : self.filled] for room in self._room))

    def finish(self) -> Features:
        """Return all ranks' entries in row order, with this rank's values. Each must call this."""
        own = self.since(0)
        if (own.rows.diff() < 0).any():
            own = own.select(own.rows.argsort())
        shares = gather_objects((own.labels.numpy(), own.rows.numpy(), self._finite))
        labels, rows, finite = zip(*shares, strict=True)
        if not all(finite):
            raise Diverged("the encoder's features are")
        if world_size() == 1:
            return own
        every_row, order = torch.from_numpy(np.concatenate(rows)).sort()
        every_label = torch.from_numpy(np.concatenate(labels))[order]
        return Features(own.values, every_label, every_row, torch.isin(every_row, own.rows))


class Device(NamedTuple):
    """Where an encoder runs, in which `precision`, and with how many loader processes."""

    device: torch.device
    precision: Callable[[], AbstractContextManager[Any]]
    workers: int | None

    @classmethod
    def of(cls, trainer: pl.Trainer, workers: int | None) -> Device:
        """Return the device and the precision of `trainer`."""
        return cls(trainer.strategy.root_device, trainer.precision_plugin.forward_context, workers)

    def preload(
        self, data_index: DataIndex, rows: np.ndarray, form: InputSpec
    ) -> list[LabeledBatch]:
        """Return this rank's decoded batches of a small sample, which is encoded many times."""
        kind = self.device.type
        return list(scoring_loader(data_index, rows, form, kind, None, self.workers, brief=True))

    def extract(
        self,
        encoder: Encoder,
        data_index: DataIndex,
        rows: np.ndarray,
        batch_size: int | None = None,
        saved: SavedScoring | FeatureCache | None = None,
        name: str = "",
    ) -> Features:
        """Return the features of `rows`, shared among the ranks. Every rank must call this.

        A long extraction saves its progress in `saved` under `name`, and resumes from there.
        """
        earlier = saved.features(name) if saved else []
        done = chain.from_iterable(gather_objects([block.rows.numpy() for block in earlier]))
        rows = np.setdiff1d(rows, np.concatenate([rows[:0], *done]))
        loader = scoring_loader(
            data_index, rows, encoder.form, self.device.type, batch_size, self.workers
        )
        count = sum(len(block.rows) for block in earlier) + rows_of_this_rank(loader)
        extraction = Extraction(count, encoder.width)
        while earlier:
            extraction.add(earlier.pop())

        kept, started = extraction.filled, time.monotonic()
        due = started + SECONDS_PER_SAVE
        title = f"Encoding {len(rows):,} {data_index.inputs.ledger.noun}"
        for number, batch in enumerate(shown_once(loader, len(loader), title), 1):
            with self.precision():
                extraction.add(encode(encoder, batch))
            now = time.monotonic()
            over, long = number == len(loader), now > started + SECONDS_PER_SAVE
            if saved and (now > due or (over and (long or saved.keeps_quick_passes))):
                saved.add_features(name, extraction.since(kept))
                kept, due = extraction.filled, time.monotonic() + SECONDS_PER_SAVE
        return extraction.finish()
