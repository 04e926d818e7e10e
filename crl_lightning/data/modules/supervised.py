"""Augmented images with their labels, for fine-tuning and for a probe trained by SGD."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.randomness import uniform
from crl_lightning.data.modules.labeled import LabeledBatch, LabeledDataModule
from crl_lightning.data.modules.pretraining import PretrainDataModule
from crl_lightning.data.sampling.input_specs import given_spec
from crl_lightning.data.sampling.samplers import Sampler, ShuffledSampler, place_in_class
from crl_lightning.data.sources import Source
from crl_lightning.data.splitting.corpus import Corpus
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.networks import InputSpec

COLORS_KEPT: dict[str, Any] = {"jitter": 0.0, "grayscale": 0.0, "blur": 0.0}
_OWN_STREAM = 2**32  # no seed of a split reaches it


def check_fraction(fraction: float) -> None:
    """Refuse a `label_fraction` that is not above 0 and at most 1."""
    require(0 < fraction <= 1, f"label_fraction is {fraction}; use a share above 0 and up to 1.")


def with_labels(corpus: Corpus, fraction: float = 1.0, seed: int = 0) -> Corpus:
    """Return `corpus`, to train on `fraction` of each class's labels, and on one at least.

    Images are chosen by their content, and a smaller fraction is part of a larger one. The
    validation set counts towards the whole, but is never trained on.
    """
    check_fraction(fraction)
    data_index, rows = corpus.labeled, corpus.rows(Role.TRAIN)
    labels = data_index.labels[rows]
    missing = [data_index.classes[i] for i in np.setdiff1d(range(len(data_index.classes)), labels)]
    require(
        not missing,
        f"{data_index.name}: every image of class {', '.join(map(repr, missing[:5]))} is in the "
        "test set or the validation set. Add training images.",
    )
    whole = np.bincount(data_index.labels[corpus.rows(Role.TRAIN, Role.MONITOR)])
    keys = uniform(torch.from_numpy(data_index.hashes[rows]) + _OWN_STREAM + seed, 1)[:, 0].numpy()
    chosen = place_in_class(labels, keys) < (fraction * whole).round().clip(min=1)[labels]
    return replace(corpus, data=data_index, pretrain_rows=rows[chosen], groups=None)


class SupervisedDataModule(PretrainDataModule):
    """One labelled view of each training image for `fit`, and the test set for `test`.

    Args:
        data: A source with labels, or a `Corpus` that is already split.
        label_fraction: The share of each class's labels to train on.
        views: The augmentations; by default a crop and a flip.
        options: The other keywords of `UnlabeledDataModule`.
    """

    def __init__(
        self,
        data: Source | Corpus,
        *,
        image_size: int | None = None,
        form: InputSpec | None = None,
        label_fraction: float = 1.0,
        views: ViewsConfig | None = None,
        **options: Any,
    ) -> None:
        form = given_spec(form, image_size)
        self.plain = LabeledDataModule(data, form=form, workers=options.get("workers"))
        self.classes, self.label_fraction = self.plain.classes, label_fraction
        super().__init__(
            with_labels(self.plain.corpus, label_fraction, options.get("seed", 0)),
            form=form,
            views=views or ViewsConfig(**COLORS_KEPT),
            **options,
        )
        self._labels = torch.from_numpy(self.corpus.labeled.labels)

    @property
    def labels_used(self) -> int:
        """How many labels shape the network."""
        return len(self.corpus.pretrain_rows)

    def build_sampler(self) -> Sampler:
        return ShuffledSampler(self.corpus.pretrain_rows)

    def inherit(self, record: SplitRecord) -> None:
        """Keep the split of the pretraining that `record` describes, unless one was given."""
        self.plain.inherit(record)
        self.corpus = with_labels(self.plain.corpus, self.label_fraction, self.seed)
        self.view_loader = self.build_view_loader()
        self.sampler = self.build_sampler()

    def test_dataloader(self) -> DataLoader[LabeledBatch]:
        self.plain.trainer = self.trainer
        return self.plain.test_dataloader()

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, LabeledBatch):
            return batch
        views = super().on_after_batch_transfer(batch, dataloader_idx)
        self._labels = to_device(self._labels, views.rows.device)
        views.labels = self._labels[views.rows[0]]
        return views
