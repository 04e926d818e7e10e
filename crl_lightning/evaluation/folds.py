"""The folds that an evaluation scores: the validation set, and training rows if it is small."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data import Corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation.accuracy import Answers
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import ROUGH_TOLERANCE, LogisticRegression
from crl_lightning.evaluation.means import ClassMeans
from crl_lightning.evaluation.probing import DEFAULT_PENALTY, deal_folds
from crl_lightning.evaluation.suite import neighbor_hits

ENOUGH_SCORED = 500
_TRAINING_FOLDS = 4  # the validation set is the fifth fold
_DRAWS = 20


class Fold(NamedTuple):
    """Masks [N] of the entries to fit classifiers on, and of those to score them on."""

    fit: Tensor
    scored: Tensor


def monitoring_folds(corpus: Corpus, rows: np.ndarray, cross_validate: bool = True) -> list[Fold]:
    """Return folds of the labelled `rows`, which include no test row. No row is scored twice.

    The first fold scores the validation set. The training rows follow, a fold at a time, until
    `ENOUGH_SCORED` are scored. Nothing is fitted on a declared `val` split.
    """
    roles, labels = corpus.roles[rows], corpus.labeled.labels[rows]
    training = roles == Role.TRAIN
    masks = [(training, ~training)]
    # An encoder that has learned its training rows' labels would score too well on those rows.
    if cross_validate and not corpus.split.used_labels:
        fold = np.full(len(rows), -1)
        fold[training] = deal_folds(labels[training], corpus.units(rows[training]), _TRAINING_FOLDS)
        for each in range(_TRAINING_FOLDS):
            if sum(scored.sum() for _, scored in masks) >= ENOUGH_SCORED:
                break
            fit = (fold != each) & (roles != Role.VALIDATION)
            scored = (fold == each) & np.isin(labels, labels[fit])
            if scored.any():
                masks.append((fit, scored))
    return [Fold(torch.from_numpy(fit), torch.from_numpy(scored)) for fit, scored in masks]


def fold_hits(features: Features, folds: Sequence[Fold], device: torch.device) -> dict[str, Tensor]:
    """Return how often each classifier is right about each scored entry, fold after fold."""
    dense = features._replace(labels=features.labels.unique(return_inverse=True)[1])
    classes = int(dense.labels.max()) + 1
    # The probes share one standardisation, which uses no labels and is most of their cost.
    fitted = torch.stack([fold.fit for fold in folds]).any(dim=0)
    problem = LogisticRegression(dense.select(fitted).to(device), classes)
    parts = defaultdict[str, list[Tensor]](list)
    for fold in folds:
        fit, scored = (dense.select(mask).to(device) for mask in fold)
        head = problem.on(fold.fit[fitted].nonzero()[:, 0]).solve(DEFAULT_PENALTY, ROUGH_TOLERANCE)
        hits = {f"probe/{k}": found[None] for k, found in Answers.of(head, scored).top().items()}
        for name, found in (hits | neighbor_hits(ClassMeans(fit, classes), scored, _DRAWS)).items():
            parts[name].append(found.double().mean(dim=0))
    return {name: torch.cat(found) for name, found in parts.items()}
