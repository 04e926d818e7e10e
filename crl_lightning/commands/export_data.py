"""Finding a run's training and test examples again, to calibrate and score an export."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import DataIndex, Rules, open_index
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.data.processes.progress import shown
from crl_lightning.data.sources import Source, name_of
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.sources.named import TORCHVISION
from crl_lightning.data.sources.parts import Parts
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.errors import UserError, require
from crl_lightning.networks import Encoder
from crl_lightning.runs.state import RunState

_MOST_UNASKED = 100_000  # examples; reading a source opens each of its files
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Examples:
    """A source's `train` and `test` rows, in a random order that does not depend on file names.

    `own_test_set` says whether the test rows are all in the run's own test set.
    """

    data_index: DataIndex
    train: np.ndarray
    test: np.ndarray
    own_test_set: bool

    def batches(self, rows: np.ndarray, encoder: Encoder) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the encoder's inputs for `rows`, as scoring makes them, with their labels."""
        loader = scoring_loader(self.data_index, rows, encoder.form, "cpu", _BATCH_SIZE, 0)
        for batch in shown(loader, len(loader), "Reading examples"):
            if len(batch.inputs):
                yield encoder.prepared(batch.inputs), batch.labels


class DataPlace(NamedTuple):
    """Where the examples are, and how to read them.

    Attributes:
        given: Whether the user named the source.
        obstacle: Why an export should not read the source only to print a score, if so.
    """

    source: Source | None
    given: bool
    encoding: str | None = None
    literal: bool = False
    obstacle: str = ""

    @classmethod
    def of(cls, state: RunState, data: Source | None) -> DataPlace:
        """Return the place of `data` or else of the run's own, with the run's --val and --test."""
        config, split = state.config, state.split
        labeled = getattr(config, "labeled", None)
        source = (labeled or config.data) if data is None else data
        parts = [config.val, config.test]
        if data is not None:  # they may have moved with it
            parts = [p if p and p != name_of(data) and os.path.exists(p) else None for p in parts]
        alone = config.command == "pretrain" and not labeled
        obstacles = {
            "the run has no test set": not (split.roles == Role.TEST).any(),
            "the data is large": (len(split.hashes) if alone else split.settled.sum())
            > _MOST_UNASKED,
            "the data may need a download": str(source).startswith(TORCHVISION),
        }
        obstacle = next((text for text, holds in obstacles.items() if holds and data is None), "")
        if source is not None and any(parts):
            source = Parts(source, *parts)
        return cls(source, data is not None, config.encoding, state.literal_layouts, obstacle)

    def read(self, split: SplitRecord) -> Examples:
        """Read the source, and recognise its examples in the run's split by their content."""
        require(self.source is not None, "The run names no data. Give --data.")
        assert self.source is not None
        rules = Rules(self.encoding, self.literal, split.levels, preload=False, sign=False)
        try:
            data_index = open_index(self.source, rules=rules)
        except (UserError, OSError) as error:
            if self.given:
                raise
            raise UserError(
                f"Cannot read the run's data: {str(error).splitlines()[0]}\n"
                "If it has moved, give its place as --data."
            ) from error
        own_test, train = _rows(data_index, split, Role.TEST), _rows(data_index, split, Role.TRAIN)
        if not len(train) and not np.isin(data_index.hashes, split.hashes).all():
            # New data is split as for a probe, which keeps near copies of held-out examples out.
            unlabeled = replace(data_index, labels=np.full(len(data_index), UNLABELED), classes=[])
            split = load_corpus(unlabeled if len(own_test) else data_index, inherited=split).split
            train = _rows(data_index, split, Role.TRAIN)
        test = own_test if len(own_test) else _rows(data_index, split, Role.TEST)
        test = test[data_index.labels[test] >= 0]
        # Where a test set is declared, a copy of one of its examples elsewhere is not in it.
        if (declared := data_index.splits[test] >= Declared.VAL).any():
            test = test[declared]
        return Examples(data_index, train, test, bool(len(own_test)))


def _rows(data_index: DataIndex, split: SplitRecord, role: Role) -> np.ndarray:
    """Return the rows that have this role, in the order of their hashes."""
    rows = np.flatnonzero(np.isin(data_index.hashes, split.hashes[split.roles == role]))
    return rows[np.argsort(data_index.hashes[rows], kind="stable")]
