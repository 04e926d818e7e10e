"""A file of embeddings as a source of features, for when the encoder is not available."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from crl_lightning.data import Corpus, load_corpus
from crl_lightning.data.decoding.on_disk import allocate
from crl_lightning.data.indexing.embeddings import EmbeddingFile
from crl_lightning.data.sampling.positives import EXAMPLES, distinct_rows
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.certificates import CertificateConfig, withheld
from crl_lightning.evaluation.evaluator import HEALTH_IMAGES, Evaluation, monitored_rows
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import chunk_rows
from crl_lightning.evaluation.probing import fit_probe
from crl_lightning.evaluation.suite import FITTING_ROLES, TEST_ROLES, TestSet
from crl_lightning.theory.health import feature_shape, positive_scores, uniformity

OUTSIDE = "the encoder behind these embeddings"


class Embeddings(NamedTuple):
    """A file of embeddings and the split of its rows.

    `as_declared` is False if the file's own split was unusable, and a random one took its place.
    """

    file: EmbeddingFile
    corpus: Corpus
    as_declared: bool
    largest: float  # the largest absolute value in the file

    @classmethod
    def split(cls, file: EmbeddingFile, seed: int, as_declared: bool = False) -> Embeddings:
        """Split the file as it declares, or at random if that leaves a class with no training row.

        With `as_declared`, such a split is refused instead.
        """
        data_index = file.data_index
        fitted = data_index.labels[data_index.splits == Declared.TRAIN]
        usable = np.isin(np.arange(len(data_index.classes)), fitted).all()
        drawn = replace(data_index, splits=np.zeros_like(data_index.splits))
        sources = [data_index, data_index] if as_declared else [data_index if usable else drawn]
        corpus = load_corpus(*sources, split_seed=seed)
        corpus = replace(corpus, split=replace(corpus.split, used_labels=file.used_labels))
        largest = max(float(file.values.max()), -float(file.values.min())) or 1.0
        return cls(file, corpus, bool(usable or not len(fitted)), largest)

    def features(self, rows: np.ndarray) -> Features:
        """Return these rows in float32, scaled to avoid overflow. The scale changes no accuracy."""
        values, index = self.file.values, torch.from_numpy(rows)
        scaled = allocate(len(rows), values.shape[1])
        size = chunk_rows(values.device, values.shape[1])
        for room, part in zip(scaled.split(size), index.split(size), strict=True):
            room.copy_(values[part] / self.largest)
        return Features(scaled, torch.from_numpy(self.corpus.labeled.labels[rows]), index)

    def features_of(self, roles: Sequence[Role]) -> Features:
        """Return the features of the rows that have one of these roles."""
        return self.features(self.corpus.rows(*roles))

    def sample(self, rows: np.ndarray) -> Sample:
        """Return these rows unscaled, with their labels and any positives."""
        index = slice(None) if len(rows) == len(self.file.values) else torch.from_numpy(rows)
        labels, positives = torch.from_numpy(self.corpus.labeled.labels), self.file.positives
        positives = None if positives is None else positives[index]
        return Sample(self.file.values[index], labels[index], positives)

    def evaluate(self) -> Evaluation:
        """Measure the health of every row, and the validation accuracy as during training."""
        file, data_index = self.file, self.corpus.labeled
        some = distinct_rows(data_index, np.arange(len(data_index)), HEALTH_IMAGES)
        features = self.features(some)
        evaluation = Evaluation.of(0, features, data_index, shape=feature_shape(file.values))
        evaluation.has_labels = bool(data_index.classes)
        evaluation.add_health({"uniformity": uniformity(features.values)})
        if file.positives is not None:
            rows = torch.from_numpy(some[:EXAMPLES])
            pairs = torch.stack([file.values[rows], file.positives[rows]])
            evaluation.add_health(positive_scores(pairs))
        if len(labeled := monitored_rows(self.corpus)):
            evaluation.add_labeled(self.corpus, self.features(labeled), torch.device("cpu"))
        return evaluation

    def bounds(self, setting: Setting) -> dict[str, float]:
        """Return the bounds, computed on every labelled row."""
        rows = np.flatnonzero(self.corpus.labeled.labels != UNLABELED)
        if not len(rows):
            return {}
        sample = self.sample(rows)
        return bound_scores(sample, setting, views=sample)

    def certificates(self, setting: Setting, config: CertificateConfig) -> dict[str, Any]:
        """Return the certificates of a linear probe and of the mean classifier."""
        if not self.as_declared:
            return {"certificate/withheld": "The file's split leaves a class with no train row."}
        if reason := withheld(self.corpus, OUTSIDE, config, setting):
            return dict(reason)
        fitted = fit_probe(self.corpus, self.features_of(FITTING_ROLES), torch.device("cpu"))
        test_set = TestSet(self.corpus, self.features_of(TEST_ROLES))
        fit, held_out = (self.sample(f.rows.numpy()) for f in (fitted.train, test_set.features))
        return test_set.certificates(fitted.head, OUTSIDE, config, (fit, held_out, setting))
