"""Evaluating an encoder's health, scores and bounds on small, fixed samples."""

from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from crl_lightning.data import Corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.modules.labeled import LabeledBatch
from crl_lightning.data.sampling.positives import Positives, distinct_rows
from crl_lightning.data.splitting.record import Role
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.features import Features, collect, encode, encode_positives
from crl_lightning.evaluation.filling import Filled, Filling, fill_in
from crl_lightning.evaluation.folds import Fold, fold_hits, monitoring_folds
from crl_lightning.evaluation.reconstruction import Pictures, Reconstructing, examine
from crl_lightning.evaluation.representation import (
    DEFAULT_NEGATIVES,
    Contrast,
    Representation,
    embed_all,
    embed_features,
)
from crl_lightning.networks import Encoder, InputSpec
from crl_lightning.protocols import implements
from crl_lightning.theory.health import Shape, dimension_spread, feature_shape, positive_scores

FIT_IMAGES, SCORED_IMAGES, CLASSES, HEALTH_IMAGES = 2000, 1000, 100, 1024
_WEIGHTS_PER_TENSOR = 64
_FEWEST_TUPLES, _MOST_TUPLES, _NEGATIVE_SCORES = 500, 5000, 2**21
VERDICT_SCORES = ("probe/top1", "knn/top1", "fewshot/5")


@dataclass
class Evaluation:
    """The result of one evaluation, at `step`.

    `features` belong to a sample of `data_index`, and are used for the report's pictures. With
    labels, `accuracy` [M] holds each scored example's mean over the probe, kNN and the 5-shot
    classifier, and `units` [M] holds its group. `weights` is a sample of the encoder's weights.
    """

    step: int
    scores: dict[str, float]
    shape: Shape
    data_index: DataIndex
    features: Features
    accuracy: Tensor = field(default_factory=lambda: torch.zeros(0))
    units: Tensor = field(default_factory=lambda: torch.zeros(0))
    weights: Tensor = field(default_factory=lambda: torch.zeros(0))
    validation: Features | None = None
    views: Tensor | list[list[str]] | None = None
    filled: list[Filled] = field(default_factory=list)
    reconstructions: Pictures | None = None
    has_labels: bool = False  # there may still be too few for a validation set
    distinct: int = HEALTH_IMAGES  # how many distinct examples health was measured on
    folds: int = 1  # how many folds `accuracy` was measured over

    @classmethod
    def of(
        cls,
        step: int,
        features: Features,
        data_index: DataIndex | None,
        encoder: Encoder | None = None,
        method: Representation | None = None,
        shape: Shape | None = None,
    ) -> Evaluation:
        """Begin an evaluation with the health of `features`, and of the method's embeddings.

        A `shape` that was measured on more rows is used in place of that of `features`.
        """
        shape = shape or feature_shape(features.values)
        evaluation = cls(step, {}, shape, cast(DataIndex, data_index), features)
        evaluation.add_health(shape.scores)
        if data_index is not None:
            evaluation.distinct = len(np.unique(data_index.hashes[features.rows.numpy()]))
        if encoder is not None:
            evaluation.weights = _sample_weights(encoder)
        if method is not None:
            spread = dimension_spread(embed_all(method, features))
            evaluation.add_health({"embedding_spread": float(spread.mean())})
        return evaluation

    @property
    def health(self) -> dict[str, float]:
        """The scores under `health/`."""
        return {name: value for name, value in self.scores.items() if name.startswith("health/")}

    def add_health(self, scores: dict[str, float]) -> None:
        """Add scores under `health/`."""
        self.scores |= {f"health/{name}": value for name, value in scores.items()}

    def add_labeled(
        self, corpus: Corpus, features: Features, device: torch.device, cross_validate: bool = True
    ) -> None:
        """Add the accuracies of `features`, which are those of `monitored_rows`."""
        folds = monitoring_folds(corpus, features.rows.numpy(), cross_validate)
        self.add_accuracy(features, folds, device)
        scored = torch.cat([features.rows[fold.scored] for fold in folds])
        self.units, self.data_index = torch.from_numpy(corpus.units(scored.numpy())), corpus.labeled

    def add_accuracy(self, features: Features, folds: list[Fold], device: torch.device) -> None:
        """Add each classifier's accuracy, and keep the validation set's features."""
        hits, self.folds = fold_hits(features, folds, device), len(folds)
        self.scores |= {name: float(each.mean()) for name, each in hits.items()}
        self.accuracy = torch.stack([hits[name] for name in VERDICT_SCORES]).mean(dim=0)
        self.features, self.validation = features, features.select(folds[0].scored)

    def add_bounds(self, method: Representation | None, setting: Setting | None) -> None:
        """Add the bounds on the validation set, if there is one."""
        if method is not None and setting is not None and (validation := self.validation):
            sample = Sample(embed_all(method, validation), validation.labels)
            affordable = max(_FEWEST_TUPLES, _NEGATIVE_SCORES // setting.contrast.k)
            self.scores |= bound_scores(sample, setting, tuples=min(_MOST_TUPLES, affordable))


def monitored_rows(corpus: Corpus) -> np.ndarray:
    """Return a fixed sample of the commonest classes' training and validation rows.

    The sample is empty unless there are rows of both kinds.
    """
    labels, hashes = corpus.labeled.labels, corpus.labeled.hashes
    fit, scored = corpus.rows(Role.TRAIN), corpus.rows(Role.MONITOR, Role.VALIDATION)
    counts = np.bincount(labels[fit])
    classes = np.argsort(-counts, kind="stable")[: min(CLASSES, np.count_nonzero(counts))]

    def choose(rows: np.ndarray, limit: int) -> np.ndarray:
        rows = rows[np.isin(labels[rows], classes)]
        # The split was drawn from a mix of these hashes, so their own order is independent of it.
        return rows[np.argsort(hashes[rows], kind="stable")[:limit]]

    fit, scored = choose(fit, FIT_IMAGES), choose(scored, SCORED_IMAGES)
    return np.union1d(fit, scored) if len(fit) and len(scored) else fit[:0]


def method_setting(method: Representation, contrast: Contrast | None) -> Setting:
    """Return the setting of the method's bounds, with default negatives if its loss has none."""
    negatives, used = contrast or Contrast(DEFAULT_NEGATIVES), contrast is not None
    return Setting(method.temperature, negatives, method.loss, method.norm_limit, contrastive=used)


class Evaluator:
    """Evaluates an encoder on fixed samples of a corpus, of which it holds this process's share.

    Every process must make one and call it. Without `cross_validate`, only the validation set is
    scored, however small it is.
    """

    def __init__(
        self,
        corpus: Corpus,
        form: InputSpec,
        positives: Positives | None,
        device: Device,
        cross_validate: bool = True,
    ) -> None:
        self.corpus, self.positives, self.device = corpus, positives, device
        self.cross_validate = cross_validate
        plain = np.sort(distinct_rows(corpus.data, corpus.rows_for_health(), HEALTH_IMAGES))
        labeled = monitored_rows(corpus)
        self._plain = device.preload(corpus.data, plain, form)
        self._labeled = device.preload(corpus.labeled, labeled, form)
        self._views = (
            list(positives.loader(device.device.type, device.workers)) if positives else []
        )
        self._held_out = device.preload(corpus.data, corpus.held_out_rows, form)
        # The pixels or tokens that an evaluation encodes. A reconstruction takes a second pass.
        self.volume = corpus.data.inputs.volume(plain, form) * (1 if positives else 2)
        self.volume += corpus.labeled.inputs.volume(labeled, form)
        if positives:
            self.volume += (
                positives.per_example * len(positives.sources) * positives.view_loader.volume
            )
        self.scored = len(labeled) * len(monitoring_folds(corpus, labeled, cross_validate))

    def evaluate(
        self,
        step: int,
        encoder: Encoder,
        method: Representation | None = None,
        setting: Setting | None = None,
    ) -> Evaluation:
        """Evaluate `encoder`. A `method` adds its embeddings' health, and a `setting` bounds."""
        copy_from_rank_zero(cast(nn.Module, method or encoder).buffers())  # as DDP's forward does
        plain = self._encode(encoder, self._plain)
        evaluation = Evaluation.of(step, plain, self.corpus.data, encoder, method)
        evaluation.has_labels = self.corpus.has_labels
        hashes = torch.from_numpy(self.corpus.data.hashes)
        if implements(method, Filling):
            with self.device.precision():
                scores, evaluation.filled = fill_in(method, self._held_out, hashes)
            evaluation.add_health(scores)
        if implements(method, Reconstructing):
            with self.device.precision():
                scores, evaluation.reconstructions = examine(method, self._plain, hashes)
            evaluation.add_health(scores)
        if method is not None and (positives := self.positives):
            with self.device.precision():
                project = partial(embed_features, method)
                embedded = encode_positives(encoder, positives, self._views, project)
            sources = torch.from_numpy(positives.sources)
            evaluation.add_health(positive_scores(embedded, sources))
            if self._views:
                views = positives.render(self._views[0], self.device.device)
                evaluation.views = positives.view_loader.shown(views)
        if self._labeled:
            features = self._encode(encoder, self._labeled)
            evaluation.add_labeled(self.corpus, features, self.device.device, self.cross_validate)
            evaluation.add_bounds(method, setting)
        return evaluation

    def _encode(self, encoder: Encoder, batches: list[LabeledBatch]) -> Features:
        with self.device.precision():
            return collect([encode(encoder, batch) for batch in batches])


def _sample_weights(encoder: Encoder) -> Tensor:
    # Norm layers' weights sit near 1, and would hide the movement of the rest.
    tensors = [weight.detach().flatten() for weight in encoder.parameters() if weight.ndim > 1]
    picks = [t[:: max(1, len(t) // _WEIGHTS_PER_TENSOR)].to("cpu", torch.float32) for t in tensors]
    return torch.cat([torch.zeros(0), *picks])
