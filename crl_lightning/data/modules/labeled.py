"""Loading inputs for evaluation: without augmentation, and each once over all the ranks."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from crl_lightning import distributed
from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.data.decoding.store import Squares
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.processes.parallel import BatchLoader, decoding_workers, possible_workers
from crl_lightning.data.processes.workers import worthwhile_workers
from crl_lightning.data.sampling.input_specs import given_spec, scoring_store
from crl_lightning.data.sources import Source
from crl_lightning.data.splitting.corpus import Corpus, load_corpus
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.data.text.tokens import Tokens
from crl_lightning.networks import ImageSpec, InputSpec

log = logging.getLogger(__name__)


class LabeledBatch(NamedTuple):
    """N `inputs`, perhaps none, with their `labels` and their `rows` in the index.

    Inputs are uint8 images [N, S, S, 3] or token ids [N, L]. `skipped` names the unreadable images
    that were left out.
    """

    inputs: Tensor
    labels: Tensor
    rows: Tensor
    skipped: list[str]


class _Batches:
    """Whole batches, so that features do not depend on the number of ranks.

    Empty batches even out the ranks, where repeating images would bias the scores.
    """

    def __init__(
        self, store: Squares | Tokens, labels: np.ndarray, rows: np.ndarray, batch_size: int
    ) -> None:
        self.store, self.labels, self.rows = store, labels, rows
        ranks, cuts = distributed.world_size(), store.cuts(rows, batch_size)
        self.count = math.ceil(len(cuts) / ranks) * ranks
        self.cuts = [*cuts, *[len(rows)] * ranks]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> LabeledBatch:
        rows = self.rows[self.cuts[index] : self.cuts[index + 1]]
        self.store.announce(rows)
        skipped: list[str] = []
        while True:
            try:
                parts = self.store.load(rows), self.labels[rows], rows
            except Unreadable as error:
                skipped.append(str(error))
                rows = rows[rows != error.row]
            else:
                inputs, labels, kept = map(torch.from_numpy, parts)
                return LabeledBatch(inputs, labels, kept, skipped)


def scoring_batch_size(form: InputSpec) -> int:
    """Return the default batch size for evaluation."""
    return 256 if isinstance(form, ImageSpec) and form.size <= SMALL_IMAGE_SIZE else 64


def scoring_workers(
    data_index: DataIndex, accelerator: str, batches: int, batch_bytes: int, asked: int | None
) -> int:
    """Return the number of loader workers for one pass over so many batches."""
    if asked is None:
        asked = 0 if data_index.inputs.at_hand else decoding_workers(accelerator)
        asked = min(asked, worthwhile_workers(batches))
    return possible_workers(asked, data_index.inputs.items, batch_bytes)


def scoring_loader(
    data_index: DataIndex,
    rows: np.ndarray,
    form: InputSpec,
    accelerator: str,
    batch_size: int | None = None,
    workers: int | None = None,
    brief: bool = False,
) -> DataLoader[LabeledBatch]:
    """Return this rank's batches of `rows`. If `brief`, long documents are truncated."""
    batch_size = batch_size or scoring_batch_size(form)
    batches = _Batches(scoring_store(data_index, form, brief), data_index.labels, rows, batch_size)
    ranks, rank = distributed.world_size(), distributed.rank()
    batch_bytes = ImageSpec.channels * data_index.inputs.volume(np.resize(rows, batch_size), form)
    workers = scoring_workers(data_index, accelerator, len(batches) // ranks, batch_bytes, workers)
    sampler: DistributedSampler[int] = DistributedSampler(batches, ranks, rank, shuffle=False)  # type: ignore[arg-type]
    return BatchLoader(
        batches,
        data_index.inputs.ledger,
        num_workers=workers,
        sampler=sampler,
        pin_memory=accelerator == "cuda",
    )


def rows_of_this_rank(loader: Any) -> int:
    """Return how many rows a `scoring_loader` gives at most."""
    cuts = loader.dataset.cuts
    return sum(cuts[index + 1] - cuts[index] for index in loader.sampler)


class LabeledDataModule(pl.LightningDataModule):
    """Gives the labelled training and validation sets for `fit`, and the test set for `test`.

    Args:
        data: A source with labels, or a `Corpus` that is already split.
        image_size: The encoder's input size.
        form: The encoder's input spec, `encoder.form`, in place of `image_size`. Text needs it.
        batch_size: The batch size on each rank; it does not change the result.
        workers: Loader processes for each rank.
    """

    def __init__(
        self,
        data: Source | Corpus,
        *,
        image_size: int | None = None,
        form: InputSpec | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__()
        self.corpus = data if isinstance(data, Corpus) else load_corpus(data, data)
        self._source = None if isinstance(data, Corpus) else data
        self.classes = self.corpus.labeled.classes
        self.form = given_spec(form, image_size)
        self.batch_size, self.workers = batch_size, workers

    def inherit(self, record: SplitRecord) -> None:
        """Keep the split of the pretraining that `record` describes, unless one was given."""
        if self._source is not None:
            # Another pixel range than the encoder's means reading the source again.
            same = self.corpus.labeled.levels == record.levels
            data_index = self.corpus.labeled if same else self._source
            self.corpus = load_corpus(data_index, data_index, inherited=record)
            if seen := self.corpus.test_examples_seen():
                log.warning("Pretraining saw %d of the held-out images or their groups.", seen)

    def train_dataloader(self) -> DataLoader[LabeledBatch]:
        return self._loader(Role.TRAIN, Role.MONITOR, Role.VALIDATION)

    def test_dataloader(self) -> DataLoader[LabeledBatch]:
        return self._loader(Role.TEST)

    def _loader(self, *roles: Role) -> DataLoader[LabeledBatch]:
        accelerator = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        rows = self.corpus.rows(*roles)
        return scoring_loader(
            self.corpus.labeled, rows, self.form, accelerator, self.batch_size, self.workers
        )
