"""`crl probe`: score frozen features with a linear probe, kNN and few-shot classifiers."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from crl_lightning.callbacks import ClassifierMonitor, LastCheckpoint
from crl_lightning.cluster import global_rank
from crl_lightning.commands.supervised_start import Inputs, SupervisedStart, build_datamodule
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import resolve_supervised, resolve_views
from crl_lightning.config.schema import ProbeConfig
from crl_lightning.data import SupervisedDataModule
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.splitting.corpus import check_classes
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.engine.scoring import FinalEvaluator, score_embeddings
from crl_lightning.engine.trainer import make_trainer
from crl_lightning.engine.training import Training, ignored_settings
from crl_lightning.evaluation.embeddings import Embeddings
from crl_lightning.global_state import keeping_global_state
from crl_lightning.methods import LinearProbe
from crl_lightning.reporting.data_facts import describe_data
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.checkpoint import CHECKPOINT
from crl_lightning.runs.run import Run
from crl_lightning.runs.writer import ResultWriter, RunWriter, conclude

_EPOCHS = 90


@keeping_global_state()
def probe(
    run: str | os.PathLike[str] | None = None,
    *,
    config: ProbeConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Run:
    """Score the frozen features of a run, of an encoder, or in a file of embeddings.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `ProbeConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `ProbeConfig` that override `config`.
    """
    given = Given.read(ProbeConfig, config, settings, run=run, encoder=encoder)
    start = SupervisedStart.read(given)
    asked = start.config
    with running_on(1 if asked.embeddings else asked.devices, asked.trainer) as hardware:
        if asked.embeddings:
            return _probe_file(asked, hardware)
        inputs = start.open(hardware)
        resolved, corpus, source = inputs.config, inputs.corpus, inputs.source
        evaluator = FinalEvaluator(
            corpus,
            source.encoders(),
            source.pretraining.stage,
            hardware,
            resolved,
            source.pretraining.unknown_history,
            batch_size=resolved.batch_size if resolved.protocol == "solved" else None,
            described=f"{resolved.encoder} {resolved.stem} {resolved.encoder_args}",
        )
        if resolved.protocol == "sgd":
            return _probe_by_sgd(start, inputs, evaluator)
        state = inputs.first_state(resolved, source.spec, corpus)
        with RunWriter.open_run(state, corpus, start.earlier) as writer:
            if not writer.finished:
                trained = evaluator.encoders.trained
                what = {"run": resolved.run} if resolved.run else {"encoder": resolved.encoder}
                labels = {"size": str(trained.form), **describe_data(corpus)}
                announce({**what, **trained.facts(), **labels, "hardware": hardware})
                launch(partial(_solve, resolved, evaluator, writer), hardware)
            return conclude(writer.folder, writer.finished)


def _solve(config: ProbeConfig, evaluator: FinalEvaluator, writer: RunWriter) -> None:
    """Solve and score the probe, and save it as a checkpoint. Every rank runs this."""
    findings, classes = writer.findings(), writer.state.classes
    with writer.logging(findings) as loggers:
        scores, verdict, head = evaluator(findings)
        assert head is not None
        # A Trainer saves it, so that `LinearProbe.load_from_checkpoint` reads the file too.
        checkpoint = LastCheckpoint(writer.folder / CHECKPOINT, writer.checkpoint_entries())
        trainer = make_trainer(evaluator.hardware, [checkpoint])
        module = LinearProbe(evaluator.encoders.trained, len(classes), config.penalty, config.folds)
        module.classes, module.trainer = classes, trainer
        trainer.strategy.connect(module)
        module.set_solution(head, scores["probe/penalty"])
        checkpoint.save(trainer)
        writer.finish(loggers, 0, scores, verdict)


def _probe_by_sgd(
    start: SupervisedStart[ProbeConfig], inputs: Inputs[ProbeConfig], evaluator: FinalEvaluator
) -> Run:
    corpus, hardware, encoder = inputs.corpus, evaluator.hardware, evaluator.encoders.trained
    config = resolve_supervised(inputs.config, corpus, hardware, _EPOCHS)
    config = replace(config, optimizer=config.optimizer.completed())
    if start.earlier is None:
        views = resolve_views(start.given, inputs.source.pretraining.config, encoder)
        config = replace(config, views=views)
    data = build_datamodule(partial(SupervisedDataModule, corpus), config, encoder, hardware)
    module = LinearProbe(encoder, len(data.classes), optimizer=config.optimizer)
    if start.earlier is None:
        start.given.refuse_ignored_flags(ignored_settings(module, config.trainer))
    state = inputs.first_state(config, inputs.source.spec, corpus)
    with RunWriter.open_run(state, corpus, start.earlier) as writer:
        if not writer.finished:
            training = Training(config, hardware, module, data, writer)
            announce(training.facts("linear probe"))
            launch(partial(_train_and_score, training, evaluator), hardware)
        return conclude(writer.folder, writer.finished)


def _train_and_score(
    training: Training[ProbeConfig, LinearProbe], evaluator: FinalEvaluator
) -> None:
    """Train the probe by SGD, and score it beside the solved one. Every rank runs this."""
    findings = training.writer.findings()
    with training.logging(findings) as loggers:
        monitor = ClassifierMonitor(training.config.check_every_n_steps, compare=True)
        step, logged = training.fit(loggers, monitor, [monitor])
        module = training.module.to(evaluator.device.device)
        copy_from_rank_zero(module.buffers())
        scores, verdict, _ = replace(evaluator, head=module.linear_head())(findings)
        if monitor.verdict and monitor.verdict.bad:  # predict and export use the SGD layer
            verdict = monitor.verdict
            if global_rank() == 0:
                findings.add(verdict._replace(step=findings.step))
        training.writer.finish(loggers, step, scores, verdict, logged)


def _probe_file(config: ProbeConfig, hardware: Hardware) -> Run:
    file = read_embeddings(Path(str(config.embeddings)))
    check_classes(file.data_index, "Save them as the array labels.")
    embeddings = Embeddings.split(file, config.split_seed, as_declared=True)
    corpus, (rows, width) = embeddings.corpus, file.values.shape
    with ResultWriter.open(config, corpus) as writer:
        announce({"embeddings": f"{rows:,} x {width:,}", **describe_data(corpus)})
        findings = writer.findings(file.names)
        with writer.logging(findings) as loggers:
            scores, verdict, _ = score_embeddings(embeddings, config, hardware, findings)
            writer.finish(loggers, 0, scores, verdict)
        return conclude(writer.folder)
