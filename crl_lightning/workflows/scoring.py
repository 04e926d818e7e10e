"""The final assessment: each encoder is probed once, and the reported split is read once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import pytorch_lightning as pl
from torch import nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import Monitor
from crl_lightning.data import Corpus, LabeledDataModule
from crl_lightning.data.positives import Positives
from crl_lightning.data.record import Role
from crl_lightning.distributed import copy_from_rank_zero, gather_objects
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.certificates import CertificateConfig, withheld
from crl_lightning.evaluation.features import Features, encode_positives
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.probing import Fitted
from crl_lightning.evaluation.representation import Representation, embed_features
from crl_lightning.evaluation.suite import Reported
from crl_lightning.evaluation.verdict import Judge, Verdict, verdict_alone
from crl_lightning.evaluation.watch import Check, Device, Watch
from crl_lightning.methods import LinearProbe
from crl_lightning.networks import Encoder
from crl_lightning.reporting.findings import Findings
from crl_lightning.workflows.hardware import Hardware, global_rank
from crl_lightning.workflows.run import Encoders, Stage


class Training(NamedTuple):
    """What bounds and the health of positives need beyond the encoder."""

    method: Representation
    setting: Setting
    views: ViewsConfig
    positives: Positives | None


class Assessed(NamedTuple):
    """The summary's values, the verdict, and the Trainer that can save the probe, if any."""

    scores: dict[str, Any]
    verdict: Verdict
    trainer: pl.Trainer | None


@dataclass
class Assessment:
    """Scores, bounds, certificates, health and a verdict. Every rank must call it.

    `outside` names a part whose history is unknown, if there is one. A `head` is scored as the
    trained encoder's probe, with the solved one beside it.
    """

    corpus: Corpus
    encoders: Encoders
    stage: Stage
    hardware: Hardware
    certificate: CertificateConfig
    outside: str | None
    training: Training | None = None
    penalty: float | None = None
    folds: int | None = None
    label_curve: bool = False
    head: LinearHead | None = None
    seed: int = 0
    batch_size: int | None = None
    workers: int | None = None

    def __call__(self, findings: Findings, monitor: Monitor | None = None) -> Assessed:
        """`monitor` spares the checks that it has made already."""
        setting = self.training and self.training.setting
        scores: dict[str, Any] = {**withheld(self.corpus, self.outside, self.certificate, setting)}
        trainer = reported = None
        if self.corpus.has_labels:
            trainer, reported = self._score(scores, findings)
        judge = monitor.judge if monitor else Judge(self.stage.warm)
        check = self._check(judge, findings, monitor.check if monitor else None)
        verdict = judge.verdict(check, self.stage.warmup_steps, self.stage.finished)
        if not self.stage.has_baseline:
            verdict, judge = verdict_alone(check), Judge()
        if reported is not None and self.training is not None:
            scores |= self._bounds(self.training, reported, check)
        for prefix, measured in (("", check.scores), ("untrained/", judge.untrained or {})):
            scores |= {prefix + k: v for k, v in measured.items() if k.startswith("health/")}
        scores["data/unreadable"] = unreadable(self.corpus)
        scores |= self.corpus.data.inputs.oddities(self.encoders.trained.form)
        if self.stage.warm and self.stage.has_baseline:
            scores["untrained/pretrained"] = True
        if global_rank() == 0:
            findings.add(verdict, check)
        return Assessed(scores, verdict, trainer)

    @cached_property
    def device(self) -> Device:
        """Where this rank computes."""
        return Device.of(self.hardware.trainer(), self.workers)

    def _score(self, scores: dict[str, Any], findings: Findings) -> tuple[pl.Trainer, Features]:
        """Add both encoders' scores and the certificates."""
        fitted, reported, trainer = self._probe(self.encoders.trained)
        trained, head = (
            reported.frozen(fitted, self.seed, self.label_curve),
            self.head or fitted.head,
        )
        if "certificate/withheld" not in scores:
            scores |= self._certificates(reported, head, fitted.train)
        if global_rank() == 0:
            findings.note_answers(reported, head)
        del fitted  # the largest thing in memory, and the next encoder needs the room
        scores |= trained | reported.facts
        if self.stage.step:
            fitted, before, _ = self._probe(self.encoders.untrained)
            untrained = before.frozen(fitted, self.seed, self.label_curve)
        else:
            untrained = trained if self.stage.has_baseline else {}
        scores |= {f"untrained/{name}": value for name, value in untrained.items()}
        if self.head is not None:
            for name in [name for name in scores if "probe/" in name]:
                scores[name.replace("probe/", "solved/")] = scores.pop(name)
            scores |= reported.classifier("probe", self.head)
        return trainer, reported.features

    def _probe(self, encoder: Encoder) -> tuple[Fitted, Reported, pl.Trainer]:
        data = LabeledDataModule(
            self.corpus,
            form=encoder.form,
            batch_size=self.batch_size,
            workers=self.workers,
        )
        probe = LinearProbe(encoder, len(data.classes), self.penalty, self.folds)
        trainer = self.hardware.trainer(max_epochs=1)
        trainer.fit(probe, datamodule=data)
        trainer.test(probe, datamodule=data, verbose=False)
        head, train = probe.linear_head().to(self.device.device), vars(probe).pop("train_features")
        fitted = Fitted(head, float(probe.fitted_penalty), train)
        return fitted, Reported(self.corpus, probe.test_features), trainer

    def _certificates(
        self, reported: Reported, head: LinearHead, train: Features
    ) -> dict[str, Any]:
        means = None
        if self.training is not None:
            method = self._on_device(self.training)
            # A temperature given afterwards might have been chosen with the reported split in view.
            setting = replace(self.training.setting, temperature=method.temperature)
            means = _sample(method, train), _sample(method, reported.features), setting
        return reported.certificates(head, self.outside, self.certificate, means)

    def _on_device(self, training: Training) -> Representation:
        """The method, where Lightning does not leave it, with rank 0's running statistics."""
        module = cast(nn.Module, training.method).to(self.device.device)
        copy_from_rank_zero(module.buffers())
        return training.method

    def _check(self, judge: Judge, findings: Findings, made: Check | None) -> Check:
        step, training = self.stage.step, self.training
        if made is not None and made.step == step and judge.untrained:
            return made
        trained, untrained = (encoder.to(self.device.device) for encoder in self.encoders)
        watch = Watch(self.corpus, trained.form, training and training.positives, self.device)
        if step and not judge.untrained:
            judge.remember(start := watch.check(0, untrained))
            findings.note_untrained(start)
        return watch.check(step, trained, training and self._on_device(training))

    def _bounds(self, training: Training, reported: Features, check: Check) -> dict[str, float]:
        method, device = self._on_device(training), self.device
        monitored, views = check.monitored and _sample(method, check.monitored), None
        if training.setting.contrast.of_views:
            rows, size = reported.rows.numpy(), method.encoder.image_size
            pairs = Positives.of_images(self.corpus.labeled, rows, training.views, size, views=2)
            batches = pairs.loader(device.device.type, device.workers)
            with device.precision():
                features = encode_positives(method.encoder, pairs, batches)
            first, second = embed_features(method, features)
            views = Sample(first, reported.labels, second)
        sample = _sample(method, reported)
        return bound_scores(sample, training.setting, choose_on=monitored, views=views)


def _sample(method: Representation, features: Features) -> Sample:
    return Sample(embed_features(method, features.values), features.labels)


def unreadable(corpus: Corpus) -> int:
    """How many images any rank has skipped. Every rank must call this."""
    return len(set().union(*gather_objects(corpus.unreadable())))


def describe_labels(corpus: Corpus) -> str:
    """The labelled split in a line."""
    if not corpus.has_labels:
        return "none"
    train, monitor, reported = (
        len(corpus.rows(*roles))
        for roles in ([Role.TRAIN], [Role.MONITOR, Role.VALIDATION], [Role.REPORTED])
    )
    return (
        f"{len(corpus.labeled.classes):,} classes; {train:,} to fit, {monitor:,} to monitor, "
        f"{reported:,} to report{'; used labels' if corpus.split.used_labels else ''}"
    )
