"""Scores and bounds on the monitoring split, from step 0."""

import math
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from crl_lightning.callbacks.common import log_metrics, pretraining_data
from crl_lightning.data import Corpus
from crl_lightning.data.labeled import LabeledBatch, scoring_loader
from crl_lightning.data.record import Role
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.errors import UserError
from crl_lightning.evaluation.accuracy import probe_scores
from crl_lightning.evaluation.bounds import Representation, bound_scores
from crl_lightning.evaluation.features import collect, encode
from crl_lightning.evaluation.linear import DEFAULT_PENALTY, ROUGH_TOLERANCE, LogisticRegression
from crl_lightning.evaluation.neighbors import neighbor_scores

FIT_IMAGES, SCORED_IMAGES, CLASSES = 2000, 1000, 100
TRAINING_PER_CHECK = 20
_FEWEST_STEPS = 50  # with very large batches, a check's fixed costs outweigh its images
_SCORING_PIXELS = 32**2
_DRAWS, _TUPLES = 20, 10_000


def check_interval(images: int, image_size: int, views_per_step: int) -> int:
    """Steps that are at least `TRAINING_PER_CHECK` times the work of a check on `images`.

    Encoding an image is counted as training on one view, and scoring it as training on a view of
    32 pixels. Both overestimate.
    """
    work = images * (1 + _SCORING_PIXELS / image_size**2)
    return max(_FEWEST_STEPS, math.ceil(TRAINING_PER_CHECK * work / views_per_step))


class Monitor(pl.Callback):
    """Logs `monitor/...` before training, at intervals and at the end, on a fixed subsample.

    It keeps no trained state and draws no global random numbers, so training is the same without
    it. Without labels it does nothing.

    Args:
        every_n_steps: The interval; by default from `check_interval`.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        self.every_n_steps = every_n_steps
        self.latest: dict[str, float] = {}
        self._interval = 1
        self._checked_at = -1
        self._batches: list[LabeledBatch] = []
        self._scored_rows = torch.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest = state_dict["latest"]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = pretraining_data(trainer, self)
        fit_rows, scored_rows = _subsample(data.corpus)
        self._batches, self._checked_at = [], -1
        if not len(fit_rows) or not len(scored_rows):
            return
        rows, size = np.union1d(fit_rows, scored_rows), _method(pl_module).encoder.image_size
        accelerator = pl_module.device.type
        self._batches = list(
            scoring_loader(data.corpus.labeled, rows, size, accelerator, workers=data.workers)
        )
        self._scored_rows = torch.from_numpy(scored_rows)
        self._interval = self.every_n_steps or check_interval(len(rows), size, data.views_per_step)
        if trainer.global_step == 0:
            self._check(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        remaining = trainer.estimated_stepping_batches - trainer.global_step
        if remaining == 0 or (
            trainer.global_step % self._interval == 0 and remaining >= self._interval
        ):
            self._check(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check(trainer, pl_module)  # in case training was stopped early

    def _check(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._batches or trainer.global_step == self._checked_at:
            return
        self._checked_at = trainer.global_step
        method = _method(pl_module)
        copy_from_rank_zero(method.buffers())  # as DDP does before each forward
        with trainer.precision_plugin.forward_context():
            features = collect([encode(method.encoder, batch) for batch in self._batches])
        scored = torch.isin(features.rows, self._scored_rows)
        features = features._replace(labels=features.labels.unique(return_inverse=True)[1])
        fit, held_out = (features.select(mask).to(pl_module.device) for mask in (~scored, scored))
        problem = LogisticRegression(fit, int(features.labels.max()) + 1)
        scores = probe_scores(problem.solve(DEFAULT_PENALTY, ROUGH_TOLERANCE), held_out)
        scores |= neighbor_scores(fit, held_out, _DRAWS) | bound_scores(method, held_out, _TUPLES)
        self.latest = {f"monitor/{name}": value for name, value in scores.items()}
        log_metrics(trainer, self.latest)


def _method(module: pl.LightningModule) -> Representation:
    if not isinstance(module, Representation):
        raise UserError("Monitor needs a module with encoder, temperature, loss and project.")
    return module


def _subsample(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Rows to fit on and rows to score, of the commonest classes, chosen by content."""
    labels, hashes = corpus.labeled.labels, corpus.labeled.hashes
    fit, scored = corpus.rows(Role.TRAIN), corpus.rows(Role.MONITOR, Role.VALIDATION)
    counts = np.bincount(labels[fit])
    classes = np.argsort(-counts, kind="stable")[: min(CLASSES, np.count_nonzero(counts))]

    def choose(rows: np.ndarray, limit: int) -> np.ndarray:
        rows = rows[np.isin(labels[rows], classes)]
        # The split was drawn from a mix of these hashes, so their own order is independent of it.
        return rows[np.argsort(hashes[rows], kind="stable")[:limit]]

    return choose(fit, FIT_IMAGES), choose(scored, SCORED_IMAGES)
