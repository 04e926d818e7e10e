"""Choosing the linear probe's penalty, and fitting it on all or on a few of the labels."""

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
_PRIOR = 50  # the penalty for n labels of D features is D / (50 n)


class Trial(NamedTuple):
    """A problem, and the features on which its solutions are judged."""

    problem: LogisticRegression
    held_out: Features

    def held_out_loss(self, penalty: float) -> float:
        """Return the summed cross-entropy of the solution for this penalty."""
        chunks = self.problem.solve(penalty, ROUGH_TOLERANCE).over(self.held_out)
        losses = [F.cross_entropy(logits, labels, reduction="sum") for logits, labels in chunks]
        return float(self.held_out.total(torch.stack(losses).cpu().double().sum()))


class Fitted(NamedTuple):
    """A probe, its penalty, and the features that it was fitted on."""

    head: LinearHead
    penalty: float
    train: Features


def choose_penalty(trials: Sequence[Trial]) -> float:
    """The penalty of least held-out cross-entropy, which is steadier than accuracy."""
    best_loss, best = math.inf, DEFAULT_PENALTY
    penalties = PENALTIES if trials else ()
    for penalty in shown_once(penalties, len(penalties), "Choosing the probe's penalty"):
        loss = sum(trial.held_out_loss(penalty) for trial in trials)
        if loss > best_loss:
            break
        best_loss, best = loss, penalty
    return best


def deal_folds(labels: np.ndarray, units: np.ndarray, folds: int) -> np.ndarray:
    """Each entry's fold. Units stay whole, and each class's are spread evenly."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    order = np.argsort(labels[first], kind="stable")  # a unit's number comes from its content
    return (np.argsort(order) % folds)[unit]


def refitted_rows(
    corpus: Corpus, features: Features, roles: Sequence[Role] = _REFITTED
) -> Features:
    """Return those of `features` on which the final probe is fitted."""
    return features.select(torch.from_numpy(np.isin(corpus.roles[features.rows.numpy()], roles)))


def fit_probe(
    corpus: Corpus,
    features: Features,
    device: torch.device,
    penalty: float | None = None,
    folds: int | None = None,
    refitted: Sequence[Role] = _REFITTED,
) -> Fitted:
    """Choose the penalty on the monitoring rows or over `folds`, and fit the `refitted` rows."""
    roles = corpus.roles[features.rows.numpy()]
    train = refitted_rows(corpus, features, refitted)
    problem, rows = (
        LogisticRegression(train, len(corpus.labeled.classes), device),
        train.rows.numpy(),
    )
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
    """For n = 1, 2, 5, 10...: which of `test` a probe on n labels a class gets right, [draws, N].

    The penalty follows a rule, since choosing it would take more labels.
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
