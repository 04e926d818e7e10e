"""The validation accuracy and the verdict of a classifier that is being trained."""

from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from crl_lightning.data import Corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.evaluation.accuracy import Answers, hits_of
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.features import collect, encode
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.probing import fit_probe
from crl_lightning.evaluation.verdict import (
    COLLAPSED,
    LEARNING,
    PLATEAUED,
    TOO_EARLY,
    WORTHWHILE,
    Gain,
    Verdict,
    paired_gain,
)
from crl_lightning.networks import Encoder, InputSpec

BEHIND, UNMET = "behind a linear probe", "threshold unmet"
_VALIDATION_IMAGES = 2000


class Classifying(Protocol):
    """The interface through which callbacks use a classifier. Its scores go under `name`."""

    name: str
    encoder: Encoder
    warmup_steps: int

    def linear_head(self) -> LinearHead:
        """Return the layer from the encoder's features to the logits."""


class RegularizerStatus(NamedTuple):
    """The regularising loss on `held_out` images, its `weight`, and any `threshold` for it."""

    held_out: float
    weight: float
    threshold: float | None

    @property
    def scores(self) -> dict[str, float]:
        """The `regularization/` metrics. The slack is negative while the threshold is unmet."""
        values = {"held_out": self.held_out, "weight": self.weight}
        if self.threshold is not None:
            values["slack"] = self.threshold - self.held_out
        return {f"regularization/{name}": value for name, value in values.items()}

    def amend(self, verdict: Verdict) -> Verdict:
        """Return a run's last `verdict`, made a bad one if the run misses its threshold."""
        if self.threshold is None or self.held_out <= self.threshold:
            return verdict
        evidence = (
            f"the held-out regularisation loss ends at {self.held_out:.4g}, above "
            f"{self.threshold:g}, with a weight of {self.weight:.3g}, and {verdict.evidence}"
        )
        advice = "train for longer, or raise --regularization.threshold"
        return verdict._replace(state=UNMET, evidence=evidence, next_step=advice, bad=True)


class HasRegularizer(Protocol):
    """A classifier whose encoder must also do well on unlabelled images."""

    def standing(self) -> RegularizerStatus:
        """Return the regularising loss on held-out images. Every rank must call this."""


def _validation_sample(corpus: Corpus) -> np.ndarray:
    """Return the rows of a fixed sample of the validation set."""
    rows = corpus.rows(Role.MONITOR, Role.VALIDATION)
    return np.sort(
        rows[np.argsort(corpus.labeled.hashes[rows], kind="stable")[:_VALIDATION_IMAGES]]
    )


class ClassifierEvaluator:
    """Evaluates a classifier on a fixed sample of the validation set. Every rank must call it.

    `frozen` says, for each labelled row, whether a linear probe of the starting weights is right.
    """

    def __init__(
        self, corpus: Corpus, form: InputSpec, device: Device, frozen: Tensor | None
    ) -> None:
        self.corpus, self.device, self.frozen = corpus, device, frozen
        self.rows = _validation_sample(corpus)
        self._batches = device.preload(corpus.labeled, self.rows, form)

    def probe_start(self, encoder: Encoder) -> LinearHead:
        """Fit a linear probe on the labels that training gets, and set `frozen` from it."""
        corpus, device = self.corpus, self.device
        rows = np.union1d(corpus.pretrain_rows, self.rows)
        features = device.extract(encoder, corpus.labeled, rows)
        head = fit_probe(corpus, features, device.device, refitted=[Role.TRAIN]).head
        self.frozen = torch.zeros(len(corpus.labeled), dtype=torch.bool)
        self.frozen[features.rows] = hits_of(head, features)
        return head

    def evaluate(
        self, module: Classifying, step: int, finished: bool
    ) -> tuple[dict[str, float], Verdict]:
        """Return the module's validation accuracies, and the verdict on them."""
        if not self._batches:
            evidence = "the classes have too few examples or groups for a validation set"
            return {}, Verdict(step, TOO_EARLY, evidence, "add examples to each class")
        copy_from_rank_zero(cast(nn.Module, module).buffers())  # as DDP's forward does
        with self.device.precision():
            features = collect([encode(module.encoder, batch) for batch in self._batches])
        answers, labels = Answers.of(module.linear_head(), features), features.labels
        rival, before = "for the commonest class", labels == labels.mode().values
        if self.frozen is not None:
            rival, before = "for a linear probe of the starting weights", self.frozen[features.rows]
        units = torch.from_numpy(self.corpus.units(features.rows.numpy()))
        gain = paired_gain(before.double(), (answers.rivals == 0).double(), units)
        evidence = f"validation accuracy is {gain.after:.1%} against {gain.before:.1%} {rival}"
        one_answer = len(answers.choices.unique()) == 1 < len(labels.unique())
        if one_answer and step > module.warmup_steps:
            advice = "change --optimizer.lr, or train for longer"
            verdict = Verdict(
                step, COLLAPSED, "every example gets the same class", advice, bad=True
            )
        else:
            verdict = Verdict(step, *_compare(gain, f"{evidence} ({gain})", finished))
        scores = {"verdict/gain": gain.change, "verdict/noise": gain.margin}
        return answers.shares(module.name), verdict._replace(scores=scores)


def _compare(gain: Gain, evidence: str, finished: bool) -> tuple[str, str, str, bool]:
    if gain.rose:
        advice = "use it, or train for longer" if finished else "let it run"
        return LEARNING, evidence, advice, False
    if not finished:  # until the learning rate has fallen, a good run may well be behind
        return TOO_EARLY, evidence, "let it run", False
    advice = "train for longer or change --optimizer.lr, or use crl probe instead"
    if gain.fell:
        return BEHIND, evidence, advice, True
    if gain.saturated:
        return TOO_EARLY, evidence, "no gain is left to measure, so a linear probe is enough", False
    if gain.under(WORTHWHILE):
        return PLATEAUED, evidence, advice, False
    return TOO_EARLY, evidence, "train for longer, or validate on more labelled examples", False
