"""Evaluating an encoder during training on the user's own labelled loaders."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from crl_lightning.data import ViewBatch
from crl_lightning.data.sampling.view_batch import loader_batch_size
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.errors import Diverged, require
from crl_lightning.evaluation.bounds import Setting
from crl_lightning.evaluation.evaluator import FIT_IMAGES, SCORED_IMAGES, Evaluation
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.folds import Fold
from crl_lightning.evaluation.representation import Representation
from crl_lightning.networks import Encoder, evaluating
from crl_lightning.randomness import keeping_random_state, seed_host


class LoaderEvaluator:
    """Fits classifiers on a fixed sample of `train`, and scores them on one of `validation`.

    Every process reads and encodes both samples whole, at each evaluation.
    """

    def __init__(self, train: Iterable[Any], validation: Iterable[Any], device: Device) -> None:
        self.train, self.validation = _sample(train, FIT_IMAGES), _sample(validation, SCORED_IMAGES)
        self.device = device

    def evaluate(
        self, step: int, encoder: Encoder, method: Representation, setting: Setting | None = None
    ) -> Evaluation:
        """Measure the encoder's health and accuracy, and with `setting` its bounds."""
        copy_from_rank_zero(cast(nn.Module, method).buffers())  # as DDP's forward does
        fit = self._encode(encoder, self.train, FIT_IMAGES)
        scored = self._encode(encoder, self.validation, SCORED_IMAGES)
        values, labels = map(torch.cat, zip(fit, scored, strict=True))
        features = Features(values, labels, torch.arange(len(labels)))
        is_fit = features.rows < len(fit[1])
        is_scored = ~is_fit & torch.isin(labels, fit[1])
        require(is_scored.any(), "Monitor's two loaders have no class in common.")
        evaluation = Evaluation.of(step, features.select(is_fit), None, encoder, method)
        evaluation.has_labels, evaluation.units = True, features.rows[is_scored]
        evaluation.add_accuracy(features, [Fold(is_fit, is_scored)], self.device.device)
        evaluation.add_bounds(method, setting)
        return evaluation

    def _encode(self, encoder: Encoder, loader: Iterable[Any], limit: int) -> tuple[Tensor, Tensor]:
        """Return the features and the labels of the loader's first `limit` examples."""
        values: list[Tensor] = []
        labels: list[Tensor] = []
        with keeping_random_state(), evaluating(encoder), self.device.precision():
            # A random transform then gives the same images each time.
            seed_host(0, 0, 0)
            for batch in map(ViewBatch.of, loader):
                require(
                    batch.labels is not None and batch.labels.shape == (len(batch),),
                    "Monitor's loaders must give (images, labels), with one class number an image.",
                )
                if not values:
                    batch.check_pixels(encoder)
                values.append(encoder(batch.views[0]).float().cpu())
                labels.append(cast(Tensor, batch.labels).long().cpu())
                if sum(map(len, labels)) >= limit:
                    break
        require(values, "One of Monitor's loaders is empty, or cannot be read a second time.")
        if not (features := torch.cat(values)[:limit]).isfinite().all():
            raise Diverged("the encoder's features are")
        return features, torch.cat(labels)[:limit]


def _sample(loader: Iterable[Any], limit: int) -> Iterable[Any]:
    """Return a loader of `limit` fixed examples from all over `loader`, which may be sorted."""
    size = loader_batch_size(loader)
    if not (size and isinstance(loader, DataLoader)) or isinstance(loader.dataset, IterableDataset):
        return loader
    # These draw from the whole data set, and iterating one could advance training's generator.
    whole = isinstance(loader.sampler, RandomSampler | WeightedRandomSampler | DistributedSampler)
    with keeping_random_state():
        indices = range(len(cast(Any, loader.dataset))) if whole else sorted(set(loader.sampler))
    chosen = np.random.default_rng(0).permutation(len(indices))[:limit]
    return DataLoader(
        loader.dataset,
        size,
        sampler=[indices[place] for place in sorted(chosen)],
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )
