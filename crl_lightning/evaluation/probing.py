"""Choosing the linear probe's L2 regularisation, and fitting it on all or a few of the labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data import Corpus
from crl_lightning.data.processes.progress import shown_once
from crl_lightning.data.sampling.samplers import place_in_class
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation.accuracy import hits_of
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import ROUGH_TOLERANCE, LinearHead, LogisticRegression

DEFAULT_PENALTY = 1e-2
PENALTIES = tuple(10 ** (-step / 2) for step in range(15))  # 1 down to 1e-7
_LABELS_A_CLASS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))
_MOST_DRAWS, _LABELS_OVER_DRAWS = 5, 5000
_REFITTED = Role.TRAIN, Role.MONITOR
_PRIOR = 50  # the L2 strength for n labels of D features is D / (50 n)


class Trial(NamedTuple):
    """A logistic regression, and the held-out features on which its solutions are scored."""

    problem: LogisticRegression
    held_out: Features

    def held_out_loss(self, penalty: float) -> float:
        """Return the summed held-out cross-entropy of the solution at this L2 regularisation."""
        chunks = self.problem.solve(penalty, ROUGH_TOLERANCE).over(self.held_out)
        losses = [F.cross_entropy(logits, labels, reduction="sum") for logits, labels in chunks]
        return float(self.held_out.total(torch.stack(losses).cpu().double().sum()))


class Fitted(NamedTuple):
    """A probe, its strength of L2 regularisation, and the features that it was fitted on."""

    head: LinearHead
    penalty: float
    train: Features


def choose_penalty(trials: Sequence[Trial]) -> float:
    """Return the L2 strength of least held-out cross-entropy, which is steadier than accuracy."""
    best_loss, best = math.inf, DEFAULT_PENALTY
    penalties = PENALTIES if trials else ()
    for penalty in shown_once(penalties, len(penalties), "Choosing the L2 regularisation"):
        loss = sum(trial.held_out_loss(penalty) for trial in trials)
        if loss > best_loss:
            break
        best_loss, best = loss, penalty
    return best


def deal_folds(labels: np.ndarray, units: np.ndarray, folds: int) -> np.ndarray:
    """Return each entry's fold. Groups stay whole, and each class's groups are spread evenly."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    order = np.argsort(labels[first], kind="stable")  # a group's number comes from its content
    return (np.argsort(order) % folds)[unit]


def refitted_rows(
    corpus: Corpus, features: Features, roles: Sequence[Role] = _REFITTED
) -> Features:
    """Return the entries of `features` on which the final probe is fitted."""
    return features.select(torch.from_numpy(np.isin(corpus.roles[features.rows.numpy()], roles)))


def fit_probe(
    corpus: Corpus,
    features: Features,
    device: torch.device,
    penalty: float | None = None,
    folds: int | None = None,
    refitted: Sequence[Role] = _REFITTED,
) -> Fitted:
    """Fit a probe on the rows with the `refitted` roles.

    Without a `penalty`, L2 regularisation is tuned on the validation set, or over `folds`.
    """
    roles = corpus.roles[features.rows.numpy()]
    train = refitted_rows(corpus, features, refitted)
    problem = LogisticRegression(train, len(corpus.labeled.classes), device)
    rows = train.rows.numpy()
    splits = [(corpus.roles[rows] == Role.TRAIN, features, roles != Role.TRAIN)]
    if folds:
        fold = deal_folds(train.labels.numpy(), corpus.units(rows), folds)
        splits = [(fold != each, train, fold == each) for each in np.unique(fold)]
    trials = []
    for fit, pool, held in splits if penalty is None else ():
        # A class that was not fitted has an arbitrary loss, which would drown the rest.
        held = held & np.isin(pool.labels, train.labels.numpy()[fit])
        if held.any():
            part = problem.on(torch.from_numpy(np.flatnonzero(fit)))
            trials.append(Trial(part, pool.select(torch.from_numpy(held))))
    penalty = penalty or choose_penalty(trials)
    start = trials[0].problem.on(torch.arange(len(rows))) if trials else problem
    return Fitted(start.solve(penalty), penalty, train)


def label_curve(
    train: Features, test: Features, classes: int, seed: int, device: torch.device
) -> dict[int, Tensor]:
    """Return where a probe on n = 1, 2, 5, 10... labels a class is right on `test`: [draws, N].

    The L2 regularisation follows a fixed rule, since tuning it would take more labels.
    """
    problem, curve = LogisticRegression(train, classes, device), dict[int, list[Tensor]]()
    for draw in shown_once(range(_MOST_DRAWS), _MOST_DRAWS, "Probing with fewer labels"):
        keys = np.random.default_rng([seed, draw]).random(len(train.labels))
        place, part = torch.from_numpy(place_in_class(train.labels.numpy(), keys)), problem
        for each in _LABELS_A_CLASS:
            chosen = (place < each).nonzero()[:, 0]
            if len(chosen) > len(place) / 2 or draw * len(chosen) >= _LABELS_OVER_DRAWS:
                break
            part = part.on(chosen)
            head = part.solve(train.values.shape[1] / (_PRIOR * len(chosen)), ROUGH_TOLERANCE)
            curve.setdefault(each, []).append(hits_of(head, test))
    return {each: torch.stack(hits) for each, hits in curve.items()}
