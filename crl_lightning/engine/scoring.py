"""The final assessment: each encoder is probed once, and the reported split is read once."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import Monitor
from crl_lightning.cluster import global_rank
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import DiagnoseConfig, PretrainConfig, ProbeConfig
from crl_lightning.data import Corpus
from crl_lightning.data.processes.progress import hidden_unless, shown_once
from crl_lightning.data.sampling.positives import Positives
from crl_lightning.data.splitting.record import Role
from crl_lightning.distributed import copy_from_rank_zero, gather_objects
from crl_lightning.engine.trainer import rank_device
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.certificates import withheld
from crl_lightning.evaluation.evaluator import Evaluation, Evaluator
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.features import Features, encode_positives
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.probing import Fitted, fit_probe, refitted_rows
from crl_lightning.evaluation.representation import Representation, embed_all, embed_features
from crl_lightning.evaluation.saved import SavedScoring
from crl_lightning.evaluation.suite import TestSet
from crl_lightning.evaluation.verdict import Judge, Verdict, verdict_alone
from crl_lightning.files import plain
from crl_lightning.networks import Encoder
from crl_lightning.networks.weights import weights_digest
from crl_lightning.reporting.findings import Findings
from crl_lightning.runs.source import Encoders
from crl_lightning.runs.state import Stage
from crl_lightning.theory.certificates import shortened

_FITTING_ROLES = Role.TRAIN, Role.MONITOR, Role.VALIDATION
_EMBEDDED_AT_ONCE = 4096
_TEST_SCORES = {"probe/top1": "probe", "knn/top1": "kNN", "fewshot/5": "5-shot"}


class Objective(NamedTuple):
    """What bounds and the health of positives need beyond the encoder."""

    method: Representation
    setting: Setting
    views: ViewsConfig
    positives: Positives | None


class FinalScores(NamedTuple):
    """The summary's values, the verdict, and the trained encoder's classifier, if any."""

    scores: dict[str, Any]
    verdict: Verdict
    head: LinearHead | None


@dataclass
class FinalEvaluator:
    """Scores, bounds, certificates, health and a verdict. Every rank must call it.

    `unknown_history` names a part that may have seen any data, if there is one. A `head` is
    scored as the trained encoder's probe, with the solved one beside it.

    Each rank holds its share of the features. What is finished is saved in the folder of the
    findings, so a scoring that is interrupted goes on from there.
    """

    corpus: Corpus
    encoders: Encoders
    stage: Stage
    hardware: Hardware
    config: PretrainConfig | ProbeConfig | DiagnoseConfig
    unknown_history: str | None
    objective: Objective | None = None
    penalty: float | None = None
    folds: int | None = None
    label_curve: bool = False
    head: LinearHead | None = None
    batch_size: int | None = None
    described: str = ""  # the encoder's name and arguments, if no checkpoint holds them yet

    def __call__(self, findings: Findings, monitor: Monitor | None = None) -> FinalScores:
        """`monitor` spares the checks that it has made already."""
        setting = self.objective and self.objective.setting
        scores: dict[str, Any] = {
            **withheld(self.corpus, self.unknown_history, self.config.certificate, setting)
        }
        head = test_set = None
        if self.corpus.has_labels:
            self._saved = SavedScoring(
                findings.folder, gather_objects("" if global_rank() else self._key())[0]
            )
            with hidden_unless(self.config.trainer.progress):
                head, test_set = self._score(scores, findings)
        judge = monitor.judge if monitor else Judge(self.stage.warm)
        check = self._check(judge, findings, monitor.check if monitor else None)
        verdict = judge.verdict(check, self.stage.warmup_steps, self.stage.finished)
        if not self.stage.has_baseline:
            verdict, judge = verdict_alone(check), Judge()
        verdict = verdict.with_test_result(_test_changes(scores))
        if test_set is not None and self.objective is not None:
            bounds = partial(self._bounds, self.objective, test_set, check)
            with hidden_unless(self.config.trainer.progress):
                scores |= self._saved.result("bounds", bounds)
        for prefix, measured in (("", check.scores), ("untrained/", judge.untrained or {})):
            scores |= {prefix + k: v for k, v in measured.items() if k.startswith("health/")}
        scores["data/unreadable"] = unreadable(self.corpus)
        scores |= self.corpus.data.inputs.oddities(self.encoders.trained.form)
        if self.stage.warm and self.stage.has_baseline:
            scores["untrained/pretrained"] = True
        if global_rank() == 0:
            findings.add(verdict, check)
        return FinalScores(scores, verdict, head)

    @cached_property
    def device(self) -> Device:
        """Where this rank computes."""
        return rank_device(self.hardware, self.config.trainer.workers)

    def _key(self) -> str:
        """Return a hash of all that decides the scores."""
        trained, objective = self.encoders.trained, self.objective
        parts: list[object] = [self.corpus.fingerprint(), *map(weights_digest, self.encoders)]
        # Encoders can differ in their size or their arguments alone.
        parts += [trained.form, self.described, [t.tolist() for t in self.head or ()]]
        parts += [
            self.hardware.precision,
            self.config.certificate,
            self.unknown_history,
            self.config.seed,
        ]
        parts += [self.penalty, self.folds, self.label_curve]
        if objective is not None:
            parts += [weights_digest(cast(nn.Module, objective.method)), objective.setting]
            parts += [objective.setting.rho is None or objective.setting.rho.tolist()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _score(self, scores: dict[str, Any], findings: Findings) -> tuple[LinearHead, Features]:
        """Add both encoders' scores and the certificates. Return the head and the test features."""
        certified = "certificate/withheld" not in scores
        solved, test_set, trained = self._probe("trained", self.encoders.trained, certified)
        head = self.head or solved
        findings.note_answers(test_set, head)
        scores |= trained | test_set.facts
        if self.stage.step:
            untrained = self._probe("untrained", self.encoders.untrained, certified=False)[2]
        else:
            untrained = trained if self.stage.has_baseline else {}
        scores |= {
            f"untrained/{k}": v for k, v in untrained.items() if not k.startswith("certificate/")
        }
        if self.head is not None:
            for name in [name for name in scores if "probe/" in name]:
                scores[name.replace("probe/", "solved/")] = scores.pop(name)
            scores |= test_set.classifier("probe", self.head)
        return head, test_set.features

    def _probe(
        self, name: str, encoder: Encoder, certified: bool
    ) -> tuple[LinearHead, TestSet, dict[str, Any]]:
        """Return an encoder's probe, its test features and its scores, redoing nothing saved."""
        corpus, device, saved = self.corpus, self.device.device, self._saved
        copy_from_rank_zero(encoder.to(device).buffers())

        def extract(part: str, *roles: Role) -> Features:
            rows = corpus.rows(*roles)
            return self.device.extract(
                encoder, corpus.labeled, rows, self.batch_size, saved, f"{name}-{part}"
            )

        train: Features | None = None  # the largest thing in memory

        def fit() -> tuple[Tensor, Tensor, float]:
            nonlocal train
            features = extract("train", *_FITTING_ROLES)
            head, penalty, train = fit_probe(corpus, features, device, self.penalty, self.folds)
            return head.weight, head.bias, penalty

        def score() -> dict[str, Any]:
            fitted = Fitted(
                head, penalty, train or refitted_rows(corpus, extract("train", *_FITTING_ROLES))
            )
            scores: dict[str, Any] = test_set.frozen(fitted, self.config.seed, self.label_curve)
            if certified:
                scores |= self._certificates(test_set, self.head or head, fitted.train)
            return plain(scores)

        weight, bias, penalty = saved.result(f"probe-{name}", fit)
        head, test_set = (
            LinearHead(weight, bias).to(device),
            TestSet(corpus, extract("test", Role.TEST)),
        )
        scores = saved.result(f"scores-{name}", score)
        saved.drop_features(f"{name}-train")
        return head, test_set, scores

    def _certificates(self, test_set: TestSet, head: LinearHead, train: Features) -> dict[str, Any]:
        means = None
        if self.objective is not None:
            method = self._on_device(self.objective)
            # A temperature given afterwards might have been chosen with the reported split in view.
            setting = replace(self.objective.setting, temperature=method.temperature)
            means = _class_means(method, train), _sample(method, test_set.features), setting
        return test_set.certificates(head, self.unknown_history, self.config.certificate, means)

    def _on_device(self, objective: Objective) -> Representation:
        """The method, where Lightning does not leave it, with rank 0's running statistics."""
        module = cast(nn.Module, objective.method).to(self.device.device)
        copy_from_rank_zero(module.buffers())
        return objective.method

    def _check(self, judge: Judge, findings: Findings, made: Evaluation | None) -> Evaluation:
        step, objective = self.stage.step, self.objective
        if made is not None and made.step == step and judge.untrained:
            return made
        trained, untrained = (encoder.to(self.device.device) for encoder in self.encoders)
        positives = objective and objective.positives
        evaluator = Evaluator(
            self.corpus, trained.form, positives, self.device, judge.cross_validated
        )
        if step and not judge.untrained:
            judge.remember(start := evaluator.check(0, untrained))
            findings.note_untrained(start)
        return evaluator.check(step, trained, objective and self._on_device(objective))

    def _bounds(
        self, objective: Objective, test_set: Features, check: Evaluation
    ) -> dict[str, float]:
        method, device = self._on_device(objective), self.device
        monitored, views = check.monitored and _sample(method, check.monitored), None
        if objective.setting.contrast.of_views:
            rows, size = test_set.rows.numpy(), method.encoder.image_size
            pairs = Positives.of_images(self.corpus.labeled, rows, objective.views, size, views=2)
            batches = pairs.loader(device.device.type, device.workers)
            shown = shown_once(batches, len(batches), "Encoding views for the bounds")
            with device.precision():
                project = partial(embed_features, method)
                first, second = encode_positives(method.encoder, pairs, shown, project)
            views = Sample(first, test_set.labels, second)
        sample = _sample(method, test_set)
        return plain(bound_scores(sample, objective.setting, choose_on=monitored, views=views))


def _test_changes(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return what training has added to the test accuracies that a verdict is read beside."""
    return {
        title: scores[name] - scores[f"untrained/{name}"]
        for name, title in _TEST_SCORES.items()
        if f"untrained/{name}" in scores
    }


def _sample(method: Representation, features: Features) -> Sample:
    return Sample(embed_all(method, features), features.labels)


def _class_means(method: Representation, train: Features) -> Sample:
    """Return each class's mean embedding, which is all that a certificate needs of `train`."""
    counts, sums = torch.bincount(train.labels), None
    for part in train.chunks(_EMBEDDED_AT_ONCE, None):
        embeddings = shortened(embed_features(method, part.values), method.norm_limit)
        sums = embeddings.new_zeros(len(counts), embeddings.shape[1]) if sums is None else sums
        sums.index_add_(0, part.labels, embeddings)
    classes = counts.nonzero()[:, 0]
    return Sample(train.total(cast(Tensor, sums))[classes] / counts[classes, None], classes)


def unreadable(corpus: Corpus) -> int:
    """How many images any rank has skipped. Every rank must call this."""
    return len(set().union(*gather_objects(corpus.unreadable())))
