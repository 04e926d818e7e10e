"""The path from frozen features to their test scores, under their metric names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crl_lightning.data import Corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation.accuracy import Answers, classifier_scores, hits_of, with_interval
from crl_lightning.evaluation.bounds import Sample, Setting
from crl_lightning.evaluation.certificates import CertificateConfig, certificate_scores, withheld
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.means import ClassMeans
from crl_lightning.evaluation.neighbors import knn_hits
from crl_lightning.evaluation.probing import Fitted, fit_probe, label_curve, refitted_rows
from crl_lightning.evaluation.saved import SavedScoring
from crl_lightning.files import plain

FEW_SHOT_DRAWS = 100
FITTING_ROLES, TEST_ROLES = (Role.TRAIN, Role.MONITOR, Role.VALIDATION), (Role.TEST,)


class ProbeOptions(NamedTuple):
    """How to fit and score a linear probe. The fields mean what they do in `ProbeConfig`."""

    seed: int
    penalty: float | None = None
    folds: int | None = None
    label_curve: bool = False


def neighbor_hits(
    means: ClassMeans, test: Features, draws: int, seed: int = 0
) -> dict[str, Tensor]:
    """Return where kNN and the 1-shot and 5-shot classifiers are right, each as [draws, N]."""
    few_shot = {f"fewshot/{n}": means.few_shot_hits(test, n, draws, seed) for n in (1, 5)}
    return {"knn/top1": knn_hits(means.train, test, device=means.device)[None], **few_shot}


class TestSet:
    """Scores classifiers on the `features` of the test set."""

    def __init__(self, corpus: Corpus, features: Features) -> None:
        self.corpus, self.features, self.classes = corpus, features, len(corpus.labeled.classes)
        self.units = torch.from_numpy(corpus.units(features.rows.numpy()))
        self.facts = {
            "data/reported": len(features.rows),
            "data/reported_seen": corpus.test_examples_seen(),
        }

    def classifier(self, prefix: str, head: LinearHead) -> dict[str, float]:
        """Return the accuracies of `head`, under `prefix`."""
        answers, labels = Answers.of(head, self.features), self.features.labels
        return classifier_scores(prefix, answers, labels, self.units, self.classes)

    def certificates(
        self,
        head: LinearHead,
        outside: str | None,
        config: CertificateConfig,
        means: tuple[Sample, Sample, Setting] | None = None,
    ) -> dict[str, Any]:
        """Return the certificates of `head` and of any `means`, or why there are none."""
        return withheld(self.corpus, outside, config, means and means[2]) or certificate_scores(
            self.corpus, self.features, hits_of(head, self.features), outside, config, means
        )

    def frozen(self, probe: Fitted, options: ProbeOptions) -> dict[str, float]:
        """Return the scores of the probe, class means, kNN, few-shot and any label curve."""
        device, test = probe.head.weight.device, self.features
        means = ClassMeans(probe.train, self.classes, device)
        scores = self.classifier("probe", probe.head) | {"probe/penalty": probe.penalty}
        scores |= self.classifier("mean", means.head())
        hits = neighbor_hits(means, test, FEW_SHOT_DRAWS, options.seed)
        if options.label_curve:
            curve = label_curve(probe.train, test, self.classes, options.seed, device)
            hits |= {f"labels/{each}": found for each, found in curve.items()}
            scores["labels/all"] = len(probe.train.rows) / self.classes
        for name, found in hits.items():
            scores |= with_interval(name, found, self.units)
            if len(found) > 1:
                scores[f"{name}_sd"] = float((found.sum(dim=1).double() / len(self.units)).std())
        return scores


def score_features(
    corpus: Corpus,
    features_of: Callable[[Sequence[Role]], Features],
    device: torch.device,
    options: ProbeOptions,
    certify: Callable[[TestSet, Fitted], dict[str, Any]] | None = None,
    saved: SavedScoring | None = None,
    name: str = "",
) -> tuple[LinearHead, TestSet, dict[str, Any]]:
    """Fit a linear probe, and return it with the test set and every score of frozen features.

    `features_of` gives the features of the rows with these roles, from an encoder or from a file.
    `certify` adds certificates. Finished steps are kept in `saved` under `name`, and not repeated.
    """
    train: Features | None = None  # the largest thing in memory

    def once[T](step: str, compute: Callable[[], T]) -> T:
        return saved.result(f"{step}-{name}", compute) if saved else compute()

    def fit() -> tuple[Tensor, Tensor, float]:
        nonlocal train
        features = features_of(FITTING_ROLES)
        head, penalty, train = fit_probe(corpus, features, device, options.penalty, options.folds)
        return head.weight, head.bias, penalty

    def score() -> dict[str, Any]:
        probe = Fitted(head, penalty, train or refitted_rows(corpus, features_of(FITTING_ROLES)))
        scores: dict[str, Any] = test_set.frozen(probe, options)
        return plain(scores | certify(test_set, probe) if certify else scores)

    weight, bias, penalty = once("probe", fit)
    head, test_set = LinearHead(weight, bias).to(device), TestSet(corpus, features_of(TEST_ROLES))
    return head, test_set, once("scores", score)
