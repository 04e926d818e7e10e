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
from crl_lightning.evaluation.accuracy import probe_correct
from crl_lightning.evaluation.bounds import Sample, Setting, bound_scores
from crl_lightning.evaluation.certificates import CertificateConfig, certificate_scores, withheld
from crl_lightning.evaluation.features import Features, encode_positives
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.neighbors import neighbor_hits
from crl_lightning.evaluation.representation import Representation, embed_features
from crl_lightning.evaluation.verdict import Judge, Verdict
from crl_lightning.evaluation.watch import Check, Device, Watch
from crl_lightning.methods import LinearProbe
from crl_lightning.networks import Encoder
from crl_lightning.reporting.findings import Findings
from crl_lightning.workflows.hardware import Hardware, global_rank
from crl_lightning.workflows.run import Encoders, Stage

FEW_SHOT_DRAWS = 100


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

    `outside` names a part whose history is unknown, if there is one.
    """

    corpus: Corpus
    encoders: Encoders
    stage: Stage
    hardware: Hardware
    certificate: CertificateConfig
    outside: str | None
    training: Training | None = None
    penalty: float | None = None
    seed: int = 0
    batch_size: int | None = None
    workers: int | None = None

    def __call__(self, findings: Findings, monitor: Monitor | None = None) -> Assessed:
        """`monitor` spares the checks that it has made already."""
        setting = self.training and self.training.setting
        scores: dict[str, Any] = {**withheld(self.corpus, self.outside, self.certificate, setting)}
        trainer = reported = None
        if self.corpus.has_labels:
            trainer, reported = self._score(scores)
        judge = monitor.judge if monitor else Judge(self.stage.warm)
        check = self._check(judge, findings, monitor.check if monitor else None)
        verdict = judge.verdict(check, self.stage.warmup_steps, self.stage.finished)
        if reported is not None and self.training is not None:
            scores |= self._bounds(self.training, reported, check)
        for prefix, measured in (("", check.scores), ("untrained/", judge.untrained or {})):
            scores |= {prefix + k: v for k, v in measured.items() if k.startswith("health/")}
        scores["data/unreadable"] = len(set().union(*gather_objects(self.corpus.unreadable())))
        if self.stage.warm:
            scores["untrained/pretrained"] = True
        if global_rank() == 0:
            findings.add(verdict, check)
        return Assessed(scores, verdict, trainer)

    @cached_property
    def _device(self) -> Device:
        trainer = self.hardware.trainer()
        precision = trainer.precision_plugin.forward_context
        return Device(trainer.strategy.root_device, precision, self.workers)

    def _score(self, scores: dict[str, Any]) -> tuple[pl.Trainer, Features]:
        """Add both encoders' scores and the certificates."""
        trained, probe, trainer = self._probe(self.encoders.trained)
        if "certificate/withheld" not in scores:
            scores |= self._certificates(probe)
        del probe.train_features  # the largest thing in memory, and the next encoder needs the room
        untrained = self._probe(self.encoders.untrained)[0] if self.stage.step else trained
        scores |= trained | {f"untrained/{name}": value for name, value in untrained.items()}
        scores["data/reported"] = len(probe.test_features.rows)
        scores["data/reported_seen"] = self.corpus.reported_but_seen()
        return trainer, probe.test_features

    def _probe(self, encoder: Encoder) -> tuple[dict[str, float], LinearProbe, pl.Trainer]:
        data = LabeledDataModule(
            self.corpus,
            image_size=encoder.image_size,
            batch_size=self.batch_size,
            workers=self.workers,
        )
        probe = LinearProbe(encoder, len(data.classes), self.penalty)
        trainer = self.hardware.trainer(max_epochs=1)
        trainer.fit(probe, datamodule=data)
        scores = dict(trainer.test(probe, datamodule=data, verbose=False)[0])
        train, test = (
            f.to(self._device.device) for f in (probe.train_features, probe.test_features)
        )
        hits = neighbor_hits(train, test, FEW_SHOT_DRAWS, self.seed)
        scores |= {name: float(each.mean()) for name, each in hits.items()}
        return scores | {"probe/penalty": float(probe.fitted_penalty)}, probe, trainer

    def _certificates(self, probe: LinearProbe) -> dict[str, Any]:
        reported, means = probe.test_features, None
        head = LinearHead(probe.head.weight.detach(), probe.head.bias.detach())
        correct = probe_correct(head, reported)
        if self.training is not None:
            method = self._on_device(self.training)
            # A temperature given afterwards might have been chosen with the reported split in view.
            setting = replace(self.training.setting, temperature=method.temperature)
            means = _sample(method, probe.train_features), _sample(method, reported), setting
        return certificate_scores(
            self.corpus, reported, correct, self.outside, self.certificate, means
        )

    def _on_device(self, training: Training) -> Representation:
        """The method, where Lightning does not leave it, with rank 0's running statistics."""
        module = cast(nn.Module, training.method).to(self._device.device)
        copy_from_rank_zero(module.buffers())
        return training.method

    def _check(self, judge: Judge, findings: Findings, made: Check | None) -> Check:
        step, training = self.stage.step, self.training
        if made is not None and made.step == step and judge.untrained:
            return made
        trained, untrained = (encoder.to(self._device.device) for encoder in self.encoders)
        watch = Watch(
            self.corpus, trained.image_size, training and training.positives, self._device
        )
        if step and not judge.untrained:
            judge.remember(start := watch.check(0, untrained))
            findings.note_untrained(start)
        return watch.check(step, trained, training and self._on_device(training))

    def _bounds(self, training: Training, reported: Features, check: Check) -> dict[str, float]:
        method, device = self._on_device(training), self._device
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
