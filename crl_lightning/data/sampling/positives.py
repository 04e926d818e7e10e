"""A fixed sample of positives, drawn and augmented as training would, for scoring."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from crl_lightning import distributed
from crl_lightning.augment import ViewsConfig
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.modules.labeled import scoring_batch_size, scoring_workers
from crl_lightning.data.processes.parallel import BatchLoader
from crl_lightning.data.sampling.image_loaders import build_image_loader
from crl_lightning.data.sampling.samplers import view_keys
from crl_lightning.data.sampling.view_loader import Examples, HostBatch, ViewLoader
from crl_lightning.networks import ImageSpec, InputSpec

EXAMPLES, POSITIVES = 512, 3
SCORING_EPOCH = 2**40  # an epoch that training never reaches, so these draws are new to it


class PositiveBatch(NamedTuple):
    """The loaded inputs of the sample's examples at the positions `places`."""

    host: HostBatch
    places: Tensor

    @property
    def skipped(self) -> list[str]:
        """The unreadable images whose examples were replaced."""
        return self.host.skipped


@dataclass(frozen=True)
class Positives:
    """N examples, each of the images `rows[:, n]` of `data_index`, each image in `views` views.

    Examples with the same entry in `sources` [N] are positives of one another too.
    """

    data_index: DataIndex
    view_loader: ViewLoader
    rows: np.ndarray
    views: int
    sources: np.ndarray
    form: InputSpec

    @classmethod
    def of_images(
        cls,
        data_index: DataIndex,
        rows: np.ndarray,
        config: ViewsConfig,
        image_size: int,
        views: int,
    ) -> Positives:
        """Return a sample whose positives are `views` views of each of `rows`."""
        loader = build_image_loader(data_index.images, config, image_size)
        form = ImageSpec(image_size)
        return cls(data_index, loader, rows[None], views, data_index.hashes[rows], form)

    @property
    def per_example(self) -> int:
        """How many positives an example has."""
        return self.views * len(self.rows)

    @property
    def _batch_size(self) -> int:
        return scoring_batch_size(self.form) // self.per_example

    def __len__(self) -> int:
        return math.ceil(len(self.sources) / self._batch_size)

    def __getitem__(self, index: int) -> PositiveBatch:
        places = np.arange(len(self.sources))[index * self._batch_size :][: self._batch_size]
        keys = view_keys(0, SCORING_EPOCH, index, (self.views, len(self.rows) * len(places)))

        def examples(later: int) -> np.ndarray:
            return self.rows.take(places + later, axis=1, mode="wrap")

        return PositiveBatch(
            self.view_loader.load(examples(0), keys, examples), torch.from_numpy(places)
        )

    def loader(self, accelerator: str, workers: int | None) -> DataLoader[PositiveBatch]:
        """Return this rank's batches. Each is whole, so none depends on the number of ranks."""
        mine = range(distributed.rank(), len(self), distributed.world_size())
        batch_bytes = self.view_loader.batch_bytes(self._batch_size * len(self.rows), self.views)
        workers = scoring_workers(self.data_index, accelerator, len(mine), batch_bytes, workers)
        return BatchLoader(self, self.data_index.inputs.ledger, num_workers=workers, sampler=mine)

    def render(self, batch: PositiveBatch, device: torch.device) -> Tensor:
        """Return the batch's views, [`per_example`, n, 3, S, S]."""
        with torch.compiler.set_stance("force_eager"):  # a new shape would compile again
            views = self.view_loader.on_device(self.view_loader.sent(batch.host, device))
        return views.unflatten(0, (self.per_example, -1))


def distinct_rows(data_index: DataIndex | Examples, rows: np.ndarray, limit: int) -> np.ndarray:
    """Return from two to `limit` of `rows`, chosen by content and without duplicates."""
    chosen = rows[np.unique(data_index.hashes[rows], return_index=True)[1][:limit]]
    return np.resize(chosen, max(2, len(chosen)))
