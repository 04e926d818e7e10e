"""Labelled and unlabelled images side by side, for functional regularisation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from crl_lightning.augment import ViewsConfig
from crl_lightning.data.modules.pretraining import PretrainDataModule
from crl_lightning.data.modules.supervised import SupervisedDataModule
from crl_lightning.data.sampling.batch_size import check_batch_size, default_batch_size
from crl_lightning.data.sampling.positives import SCORING_EPOCH
from crl_lightning.data.sampling.view_batch import ViewBatch
from crl_lightning.data.sampling.view_loader import HostBatch
from crl_lightning.data.splitting.corpus import Corpus
from crl_lightning.data.splitting.held_out import set_aside
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import require

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 512


class JointViews(NamedTuple):
    """The two batches that a training step of `Regularized` receives."""

    labeled: ViewBatch
    unlabeled: ViewBatch


class _JointBatch(NamedTuple):
    labeled: HostBatch
    unlabeled: HostBatch

    @property
    def skipped(self) -> list[str]:
        return self.labeled.skipped


class _JointBatches:
    """Pairs of batches by labelled (epoch, index). The unlabelled images have their own epochs."""

    def __init__(self, labeled: Any, unlabeled: Any) -> None:
        self.labeled, self.unlabeled = labeled, unlabeled

    def __getitem__(self, position: tuple[int, int]) -> _JointBatch:
        done = position[0] * self.labeled.steps + position[1]
        return _JointBatch(
            self.labeled[position], self.unlabeled[divmod(done, self.unlabeled.steps)]
        )


class RegularizedDataModule(SupervisedDataModule):
    """Gives `JointViews`. Some unlabelled images are held out, to measure the method's loss.

    Args:
        corpus: From `load_corpus(unlabeled, labeled)`.
        datamodule: The method's `datamodule`.
        unlabeled_batch_size: The unlabelled global batch size; by default chosen from the data.
        unlabeled_views: The augmentations of the unlabelled images.
        options: The other keywords of `SupervisedDataModule`.
    """

    passes_per_step = 2

    def __init__(
        self,
        corpus: Corpus,
        datamodule: Callable[..., PretrainDataModule],
        *,
        unlabeled_batch_size: int | None = None,
        unlabeled_views: ViewsConfig | None = None,
        **options: Any,
    ) -> None:
        split = corpus.split
        rows = np.union1d(corpus.pretrain_rows, corpus.held_out_rows)
        rows = rows[
            split.roles[np.searchsorted(split.hashes, corpus.data.hashes[rows])] == Role.TRAIN
        ]
        shared = {
            k: v for k, v in options.items() if k in ("image_size", "form", "workers", "preload")
        }
        whole = datamodule(replace(corpus, pretrain_rows=rows), views=unlabeled_views, **shared)
        examples, largest = len(whole.sampler.rows), whole.view_loader.largest_batch
        ranks, accelerator = options.get("ranks", 1), options.get("accelerator", "cpu")
        usual = default_batch_size(examples // 2, ranks, largest, accelerator)
        size = unlabeled_batch_size or usual
        each = examples / len(rows)  # a document has several, and some have few
        needed = size if each == 1 else max(2, 2 * size / each)
        wanted = max(needed, min(_MOST_HELD_OUT / each, _HELD_OUT_SHARE * len(rows)))
        held = set_aside(split, corpus.data.hashes[rows], wanted, or_seen=True)
        flag = "--regularization.batch_size"
        require(
            size <= each * min(held.sum(), (~held).sum()),
            f"{corpus.data.name} has {examples:,} example(s) that may be trained on, too few to "
            f"hold out one batch of {size} and train on another. Add some, or lower "
            f"{flag if size > 2 * ranks or ranks == 1 else '--devices'}.",
        )
        check_batch_size(size, examples, ranks, whole.view_loader.noun, flag)
        shared |= {"batch_size": size, "views": unlabeled_views}
        # Under one seed, the same images would come in the same order from both sides.
        shared["seed"] = options.get("seed", 0) + 2**32
        self.unlabeled_rows = rows  # those that are trained on, and those that are held out
        self.unlabeled, self._held_out = (
            datamodule(replace(corpus, pretrain_rows=rows[part]), **shared)
            for part in (~held, held)
        )
        trained = self.unlabeled.corpus.record(pretrained=True)
        super().__init__(replace(corpus, split=trained), **options)

    @property
    def labels_used(self) -> int:
        """How many labels shape the network, those that choose positive pairs included."""
        other, labeled = self.unlabeled.corpus, self.corpus.labeled
        if other.groups is None or not set(labeled.classes) <= set(other.groups.names):
            return super().labels_used
        paired = other.data.hashes[other.pretrain_rows]
        more = ~np.isin(paired, labeled.hashes[self.corpus.pretrain_rows])
        return super().labels_used + int(more.sum())

    def held_out_views(self) -> Iterator[ViewBatch]:
        """Yield this process's share of the fixed, held-out batches of unlabelled images."""
        assert self.trainer is not None
        device, held = self.trainer.strategy.root_device, self._held_out
        for batch in self._held_out_batches:
            yield self._views(held, self.transfer_batch_to_device(batch, device, 0))

    @cached_property
    def _held_out_batches(self) -> list[HostBatch]:
        held, batches = self._held_out, self._held_out.batches()
        count = min(held.steps_per_epoch, max(1, _MOST_HELD_OUT // held.batch_size))
        return [batches[SCORING_EPOCH, index] for index in range(count)]

    @property
    def views_per_step(self) -> int:
        return super().views_per_step + self.unlabeled.views_per_step

    @property
    def volume_per_step(self) -> int:
        own = super().views_per_step * self.view_loader.volume
        return own + self.unlabeled.volume_per_step

    def keep(self, steps: float, ranks: int) -> None:
        super().keep(steps, ranks)
        self.unlabeled.keep(steps, ranks)

    def worker_count(self, accelerator: str, ranks: int) -> int:
        if not all(data.corpus.data.inputs.items.shareable for data in (self, self.unlabeled)):
            return 0
        own = super().worker_count(accelerator, ranks)
        return max(own, self.unlabeled.worker_count(accelerator, ranks))

    def compile(self) -> None:
        super().compile()
        self.unlabeled.compile()

    def batches(self, keep_on: torch.device | None = None) -> Any:
        return _JointBatches(super().batches(keep_on), self.unlabeled.batches(keep_on))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        send = super().transfer_batch_to_device
        if not isinstance(batch, _JointBatch):
            return send(batch, device, dataloader_idx)
        labeled, unlabeled = batch
        return _JointBatch(send(labeled, device, 0), send(unlabeled, device, 0))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not isinstance(batch, _JointBatch):
            return batch
        labeled = super().on_after_batch_transfer(batch.labeled, dataloader_idx)
        return JointViews(labeled, self._views(self.unlabeled, batch.unlabeled))

    def _views(self, data: PretrainDataModule, batch: HostBatch) -> ViewBatch:
        data.trainer, data.making_views = self.trainer, self.making_views
        data.views_at_once, data.views_on_host = self.views_at_once, self.views_on_host
        data.corpus.data.inputs.ledger.add(batch.skipped)
        return data.on_after_batch_transfer(batch, 0)
