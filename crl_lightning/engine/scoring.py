"""The final scores of a command, for an encoder, a fine-tuned network or a file of embeddings."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import Monitor
from crl_lightning.cluster import global_rank
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import DiagnoseConfig, FinetuneConfig, PretrainConfig, ProbeConfig
from crl_lightning.data import Corpus, RegularizedDataModule, SupervisedDataModule
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.processes.progress import hidden_unless, shown_once
from crl_lightning.data.sampling.positives import Positives
from crl_lightning.data.splitting.record import Role
from crl_lightning.distributed import copy_from_rank_zero, gather_objects
from crl_lightning.engine.trainer import rank_device
from crl_lightning.engine.training import Training
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.certificates import withheld
from crl_lightning.evaluation.choice import Choice
from crl_lightning.evaluation.embeddings import OUTSIDE, Embeddings
from crl_lightning.evaluation.evaluator import Evaluation, Evaluator
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.features import Features, encode_positives
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.probing import Fitted
from crl_lightning.evaluation.representation import Representation, embed_all, embed_features
from crl_lightning.evaluation.saved import SavedScoring
from crl_lightning.evaluation.suite import (
    FITTING_ROLES,
    TEST_ROLES,
    ProbeOptions,
    TestSet,
    score_features,
)
from crl_lightning.evaluation.teachers import Teacher
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.evaluation.verdict_rules import VerdictRules, verdict_alone
from crl_lightning.files import plain
from crl_lightning.methods import FineTune
from crl_lightning.methods.soft_labels import SoftLabels
from crl_lightning.networks import Encoder
from crl_lightning.networks.weights import weights_digest
from crl_lightning.reporting.findings import Findings
from crl_lightning.runs.source import Encoders
from crl_lightning.runs.state import Stage
from crl_lightning.theory.certificates import shortened

_EMBEDDED_AT_ONCE = 4096
_TEST_SCORES = {"probe/top1": "probe", "knn/top1": "kNN", "fewshot/5": "5-shot"}


class Objective(NamedTuple):
    """The method and its settings, which the bounds and the health of positives need."""

    method: Representation
    setting: Setting
    views: ViewsConfig
    positives: Positives | None


class FinalScores(NamedTuple):
    """The summary's values, the verdict, and the probe of the trained encoder, if any."""

    scores: dict[str, Any]
    verdict: Verdict
    head: LinearHead | None = None

    @property
    def summary(self) -> dict[str, Any]:
        """The scores, with the verdict's text and numbers."""
        return self.scores | self.verdict.words | self.verdict.scores


@dataclass
class FinalEvaluator:
    """Scores an encoder beside its untrained self, with bounds, certificates and a verdict.

    Every rank must call it, and holds its own share of the features. Finished steps are saved in
    the run's folder, so an interrupted evaluation resumes.

    `unknown_history` names a part of the model that may have seen any data, if there is one. A
    given `head` is scored under `probe/`, and the solved probe then under `solved/`.
    """

    corpus: Corpus
    encoders: Encoders
    stage: Stage
    hardware: Hardware
    config: PretrainConfig | ProbeConfig | DiagnoseConfig
    unknown_history: str | None
    objective: Objective | None = None
    head: LinearHead | None = None
    batch_size: int | None = None
    described: str = ""  # the encoder's name and arguments, if no checkpoint holds them yet
    teacher: Teacher | None = None  # which is scored too
    choice: Choice | None = None  # if the trained encoder's weights were chosen after training

    def __call__(self, findings: Findings, monitor: Monitor | None = None) -> FinalScores:
        """Return the final scores, reusing the evaluations that `monitor` made in training."""
        corpus, stage, objective = self.corpus, self.stage, self.objective
        setting, certificate = objective and objective.setting, self.config.certificate
        scores: dict[str, Any] = withheld(corpus, self.unknown_history, certificate, setting)
        head = test = None
        with hidden_unless(self.config.trainer.progress):
            if corpus.has_labels:
                key = gather_objects("" if global_rank() else self._key())[0]
                self._saved = SavedScoring(findings.folder, key)
                head, test = self._score(scores, findings)
            judge = monitor.judge if monitor else VerdictRules(stage.warm)
            made = monitor.evaluation if monitor and self._share == 1 else None
            evaluation = self._evaluate(judge, findings, made)
            if test is not None and objective is not None:
                bounds = partial(self._bounds, objective, test, evaluation)
                scores |= self._saved.result("bounds", bounds)
        scores |= evaluation.health
        if stage.has_baseline:
            verdict = judge.verdict(evaluation, stage.warmup_steps, stage.finished)
            scores |= _untrained(judge.untrained.health if judge.untrained else {})
        else:
            verdict = verdict_alone(evaluation)
        if self.choice is not None:
            scores, verdict = scores | self.choice.scores, self.choice.final_verdict(verdict)
        verdict = verdict.with_test_result(_test_changes(scores))
        scores |= _input_counts(corpus, corpus.data, self.encoders.trained)
        if stage.warm and stage.has_baseline:
            scores["untrained/pretrained"] = True
        if global_rank() == 0:
            findings.add(verdict, evaluation)
        return FinalScores(scores, verdict, head)

    @cached_property
    def device(self) -> Device:
        """The device and precision in which this rank computes."""
        return rank_device(self.hardware, self.config.trainer.workers)

    @property
    def _share(self) -> float:
        return self.choice.share if self.choice else 1.0

    def _key(self) -> str:
        """Return a hash of all that decides the scores."""
        trained, objective = self.encoders.trained, self.objective
        parts: list[object] = [self.corpus.fingerprint(), *map(weights_digest, self.encoders)]
        # Encoders can differ in their size or their arguments alone.
        parts += [trained.form, self.described, [t.tolist() for t in self.head or ()]]
        parts += [self.hardware.precision, self.config.certificate, self.unknown_history]
        parts += [*_probe_options(self.config), *([self.teacher.key] if self.teacher else [])]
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
        if self.stage.step and self._share:
            untrained = self._probe("untrained", self.encoders.untrained, certified=False)[2]
        else:
            untrained = trained if self.stage.has_baseline else {}
        scores |= _untrained(untrained) | self._teacher_scores()
        if self.head is not None:
            for name in [name for name in scores if "probe/" in name]:
                scores[name.replace("probe/", "solved/")] = scores.pop(name)
            scores |= test_set.classifier("probe", self.head)
        return head, test_set.features

    def _probe(
        self, name: str, encoder: Encoder, certified: bool
    ) -> tuple[LinearHead, TestSet, dict[str, Any]]:
        """Return an encoder's probe, its test features and its scores, redoing nothing saved."""
        corpus, device, saved = self.corpus, self.device, self._saved
        copy_from_rank_zero(encoder.to(device.device).buffers())

        def extract(roles: Sequence[Role]) -> Features:
            rows, part = corpus.rows(*roles), f"{name}-{'test' if roles == TEST_ROLES else 'train'}"
            return device.extract(encoder, corpus.labeled, rows, self.batch_size, saved, part)

        options, certify = _probe_options(self.config), self._certificates if certified else None
        result = score_features(corpus, extract, device.device, options, certify, saved, name)
        saved.drop_features(f"{name}-train")
        return result

    def _teacher_scores(self) -> dict[str, Any]:
        """Return the scores of the teacher's features, if it has them for every labelled input."""
        corpus, teacher, device = self.corpus, self.teacher, self.device
        if not teacher or len(
            teacher.lacks(corpus.labeled, corpus.rows(*FITTING_ROLES, Role.TEST))
        ):
            return {}

        def extract(roles: Sequence[Role]) -> Features:
            return teacher.features(corpus.labeled, corpus.rows(*roles), device)

        options = _probe_options(self.config)
        scores = score_features(
            corpus, extract, device.device, options, None, self._saved, "teacher"
        )
        return {f"teacher/{name}": value for name, value in scores[2].items()}

    def _certificates(self, test_set: TestSet, probe: Fitted) -> dict[str, Any]:
        head = self.head or probe.head
        means = None
        if self.objective is not None:
            method = self._on_device(self.objective)
            # A temperature given afterwards might have been chosen by looking at the test set.
            setting = replace(self.objective.setting, temperature=method.temperature)
            means = _class_means(method, probe.train), _sample(method, test_set.features), setting
        return test_set.certificates(head, self.unknown_history, self.config.certificate, means)

    def _on_device(self, objective: Objective) -> Representation:
        """Return the method on this rank's device, with rank 0's running statistics."""
        module = cast(nn.Module, objective.method).to(self.device.device)
        copy_from_rank_zero(module.buffers())
        return objective.method

    def _evaluate(
        self, judge: VerdictRules, findings: Findings, made: Evaluation | None
    ) -> Evaluation:
        step, objective = self.stage.step, self.objective
        if made is not None and made.step == step and judge.untrained:
            return made
        trained, untrained = (encoder.to(self.device.device) for encoder in self.encoders)
        positives = objective and objective.positives
        evaluator = Evaluator(
            self.corpus, trained.form, positives, self.device, judge.cross_validated
        )
        if step and not judge.untrained:
            judge.remember(start := evaluator.evaluate(0, untrained))
            findings.note_untrained(start)
        return evaluator.evaluate(step, trained, objective and self._on_device(objective))

    def _bounds(
        self, objective: Objective, test_set: Features, evaluation: Evaluation
    ) -> dict[str, float]:
        method, device = self._on_device(objective), self.device
        validation, views = evaluation.validation and _sample(method, evaluation.validation), None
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
        return plain(bound_scores(sample, objective.setting, choose_on=validation, views=views))


def score_embeddings(
    embeddings: Embeddings, config: ProbeConfig, hardware: Hardware, findings: Findings
) -> FinalScores:
    """Return what `crl probe` reports of a file of embeddings."""
    head, test_set, scores = score_features(
        embeddings.corpus,
        embeddings.features_of,
        torch.device(hardware.accelerator),
        _probe_options(config),
        lambda test_set, probe: test_set.certificates(probe.head, OUTSIDE, config.certificate),
    )
    findings.note_answers(test_set, head)
    evaluation, verdict = _evaluate_embeddings(embeddings, findings)
    return FinalScores(test_set.facts | scores | evaluation.health, verdict)


def diagnose_embeddings(
    embeddings: Embeddings, config: DiagnoseConfig, setting: Setting, findings: Findings
) -> FinalScores:
    """Return what `crl diagnose` reports of a file of embeddings."""
    theory = embeddings.bounds(setting) | embeddings.certificates(setting, config.certificate)
    evaluation, verdict = _evaluate_embeddings(embeddings, findings)
    health = evaluation.health
    accuracies = {f"monitor/{k}": v for k, v in evaluation.scores.items() if k not in health}
    return FinalScores(health | accuracies | theory, verdict)


def score_finetuned(
    training: Training[FinetuneConfig, FineTune], findings: Findings, frozen_head: LinearHead
) -> dict[str, Any]:
    """Return the test scores of a fine-tuned network, and of a probe of its starting weights."""
    data, state = cast(SupervisedDataModule, training.data), training.writer.state
    corpus, device = data.corpus, rank_device(training.hardware, data.workers)
    module = training.module.to(device.device)
    copy_from_rank_zero(module.buffers())
    first = copy.deepcopy(module.encoder)
    first.load_state_dict(state.encoder.untrained)
    before, after = (
        TestSet(corpus, device.extract(encoder, corpus.labeled, corpus.rows(Role.TEST)))
        for encoder in (first, module.encoder)
    )
    head = module.linear_head()
    scores = after.classifier("finetune", head) | before.classifier("frozen", frozen_head)
    findings.note_answers(after, head)
    if isinstance(soft := getattr(module, "method", None), SoftLabels):
        taught = soft.teacher.features(corpus.labeled, corpus.rows(Role.TEST), device)
        theirs = cast(LinearHead, soft.teacher.head).to(device.device)
        scores |= TestSet(corpus, taught).classifier("teacher", theirs)
    read = data.unlabeled.corpus if isinstance(data, RegularizedDataModule) else corpus
    counts = {"data/labels": data.labels_used} | _input_counts(read, corpus.labeled, module.encoder)
    unknown = state.history().unknown_history
    certified = after.certificates(head, unknown, training.config.certificate)
    return {**scores, **after.facts, **counts, **certified}


def _evaluate_embeddings(embeddings: Embeddings, findings: Findings) -> tuple[Evaluation, Verdict]:
    evaluation = embeddings.evaluate()
    verdict = verdict_alone(evaluation)
    if global_rank() == 0:
        findings.add(verdict, evaluation)
    return evaluation, verdict


def _probe_options(config: PretrainConfig | ProbeConfig | DiagnoseConfig) -> ProbeOptions:
    if isinstance(config, ProbeConfig):
        return ProbeOptions(config.seed, config.penalty, config.folds, config.label_curve)
    return ProbeOptions(config.seed)


def _untrained(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {f"untrained/{k}": v for k, v in scores.items() if not k.startswith("certificate/")}


def _test_changes(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return how much training changed each test accuracy that the verdict may quote."""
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


def _input_counts(read: Corpus, data_index: DataIndex, encoder: Encoder) -> dict[str, Any]:
    """Count the inputs that any rank skipped, and the unusual ones. Every rank must call this."""
    unreadable = len(set().union(*gather_objects(read.unreadable())))
    return {"data/unreadable": unreadable, **data_index.inputs.oddities(encoder.form)}
