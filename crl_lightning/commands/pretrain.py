"""`crl pretrain`."""

import copy
import os
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pytorch_lightning as pl

from crl_lightning.callbacks import Monitor, StopOnPlateau
from crl_lightning.commands.pretrain_start import PretrainStart
from crl_lightning.config.adaptation import with_batch_and_length, with_layers
from crl_lightning.config.defaults import default_optimizer
from crl_lightning.config.plugins import build_plugins
from crl_lightning.config.resolve import resolve_config
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.data import Corpus
from crl_lightning.engine.keeping import keep_best
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.engine.scoring import FinalEvaluator, Objective
from crl_lightning.engine.training import Training, ignored_settings
from crl_lightning.evaluation.evaluator import Evaluation, method_setting
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.global_state import keeping_global_state
from crl_lightning.imports import OBJECT
from crl_lightning.methods import Method, build_method, method_class
from crl_lightning.methods.student import Student
from crl_lightning.networks import Encoder
from crl_lightning.networks.backbones import is_class_path
from crl_lightning.networks.depth import describe_trained
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.networks.weights import weights_digest
from crl_lightning.randomness import seed_torch
from crl_lightning.reporting.terminal import announce
from crl_lightning.reporting.tracking import log_examples
from crl_lightning.runs.folder import choose_folder, locked
from crl_lightning.runs.kept import ResumeFromEnd
from crl_lightning.runs.named import named_encoder
from crl_lightning.runs.recovery import is_finished
from crl_lightning.runs.run import Run
from crl_lightning.runs.source import Encoders
from crl_lightning.runs.state import RunState, Stage
from crl_lightning.runs.teacher import give_teacher
from crl_lightning.runs.writer import RunWriter, conclude


@keeping_global_state()
def pretrain(config: PretrainConfig | str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Pretrain an encoder, and score it beside the untrained one.

    Args:
        config: A recipe's name, a YAML file or a `PretrainConfig`.
        settings: Fields of `PretrainConfig` that override it. A section is a dict or a config
            object; `data` and `labeled` may be Datasets, `method` a name, `encoder` a module,
            `views["albumentations"]` a pipeline, and `callbacks` and `loggers` lists of
            Lightning's. A module is copied, not changed.
    """
    start = PretrainStart.read(config, settings, resuming=True)
    plugins = build_plugins(start.config, is_finished(start.earlier))
    with running_on(start.config.devices, start.config.trainer) as hardware:
        if start.earlier is not None:
            with locked(start.earlier.path):  # a second job is refused before its long scan
                if start.finished_without_data:
                    return conclude(start.earlier.path, already_finished=True)

        # Read and split the data, and choose the settings that depend on it.
        corpus = start.load_corpus()
        resolved = resolve_config(start.given, start.stored, corpus, hardware)
        by_recipe = _recipe_chose_optimizer(start, resolved)

        # Build the encoder, the method and its DataModule.
        seed_torch(resolved.seed)
        encoder, spec = _first_encoder(start, resolved, corpus)
        if resolved.freeze_batchnorm:
            encoder.freeze_batchnorm()
        resolved = with_layers(resolved, encoder)
        if isinstance(resolved.train_layers, int):
            encoder.train_last(resolved.train_layers)
        optimizer = default_optimizer(resolved, encoder, corpus)
        method = build_method(resolved.method, encoder, optimizer)
        teacher = None
        if start.teacher is not None:
            teacher, options = give_teacher(
                method, resolved.method, start.teacher, corpus, hardware.accelerator
            )
            resolved = replace(resolved, method=options)
        if start.earlier is None:
            start.given.refuse_ignored_flags(ignored_settings(method, resolved.trainer))
        inherited = _inherit_head(method, start.parent) if start.parent else {}
        data = method.datamodule(
            corpus,
            image_size=resolved.image_size,
            batch_size=resolved.batch_size,
            views=resolved.views,
            seed=resolved.seed,
            workers=resolved.trainer.workers,
            preload=resolved.trainer.cache,
            ranks=hardware.ranks,
            accelerator=hardware.accelerator,
        )
        resolved = with_batch_and_length(resolved, encoder, data, hardware)

        # Take the folder, train and score on every rank, and report.
        out = choose_folder(resolved.out, resolved.method["name"].rpartition(".")[2])
        final = replace(resolved, out=out, optimizer=optimizer)
        unnamed = (spec.name.startswith(OBJECT) or final.weights) and not final.init_from
        origins = [weights_digest(encoder) if unnamed else "", teacher.origin if teacher else ""]
        state = RunState.new(final, spec, corpus, "".join(origins))
        state = replace(state, ancestry=start.ancestry, default_optimizer=by_recipe)
        with RunWriter.open_run(state, corpus, start.earlier) as writer:
            if not writer.finished:
                training = Training(final, hardware, method, data, writer, plugins)
                announce(training.facts(final.method["name"]) | inherited)
                if final.train_layers != "all":
                    announce({"layers": describe_trained(encoder.backbone)})
                launch(partial(_train_and_score, training), hardware)
            return conclude(writer.folder, writer.finished)


def _recipe_chose_optimizer(start: PretrainStart, config: PretrainConfig) -> bool:
    """Return whether the optimiser is a default recipe's, which the user never named."""
    unnamed = start.given.value("optimizer.name") is None and config.optimizer.name is not None
    return unnamed and (start.stored is None or start.stored.default_optimizer)


def _first_encoder(
    start: PretrainStart, config: PretrainConfig, corpus: Corpus
) -> tuple[Encoder, EncoderSpec]:
    """Return the encoder before this run's first step, and how to build it again."""
    name, size, module = cast(str, config.encoder), config.image_size, start.given.module
    if start.earlier and not start.rebuilds_encoder:
        return start.earlier.source(module).untrained(), start.earlier.state.encoder
    if start.parent is not None:
        return start.parent.source(module).continued(size, config.stem, config.encoder_args)
    resumed = start.earlier.state.encoder if start.earlier else None
    encoder = named_encoder(config, module, size, corpus.training_texts, resumed)
    if not config.starts_published and not is_class_path(name):
        method_class(config.method["name"]).initialize(encoder)
    return encoder, EncoderSpec.of(encoder, name, config.stem, config.encoder_args)


def _inherit_head(method: Method, parent: Run) -> dict[str, str]:
    """Load the parent's head if it fits, and return a line that says what was taken."""
    taken = "encoder and head" if parent.source().load_head(method) else "encoder, with a new head,"
    step = parent.state.history().stage.step
    return {"start": f"the {taken} of {os.fspath(parent)} at step {step:,}"}


def _train_and_score(training: Training[PretrainConfig, Method]) -> None:
    """Train under the monitor, and then score on the test set. Every rank runs this."""
    config, method, data, writer = training.config, training.module, training.data, training.writer
    history, findings = writer.state.history(), writer.findings()
    with training.logging(findings) as loggers:

        def follow(verdict: Verdict, evaluation: Evaluation | None) -> None:
            findings.follow(verdict, evaluation)
            if evaluation is not None:
                log_examples(loggers, config.wandb, evaluation)

        monitor = Monitor(config.monitor.every_n_steps, follow, history.stage.warm)
        monitoring: list[pl.Callback] = [monitor] * config.monitor.enabled
        monitoring += [StopOnPlateau(monitor)] * config.monitor.stop_on_plateau
        step, logged = training.fit(loggers, monitor, [*monitoring, ResumeFromEnd()])
        if step < training.steps:
            cause = "on a plateau" if config.monitor.stop_on_plateau else "by a callback"
            announce({"stopped": f"{cause}, at step {step:,} of {training.steps:,}"})
        choosing = config.keep == "best" and step > 0
        choice = keep_best(training, step, monitor) if choosing else None
        if config.trainer.progress:
            announce({"scoring": "the trained and the untrained encoder"})

        untrained = copy.deepcopy(method.encoder)
        untrained.load_state_dict(writer.state.encoder.untrained)
        setting = method_setting(method, method.contrast(data.batch_size, training.hardware.ranks))
        scores, verdict, _ = FinalEvaluator(
            data.corpus,
            Encoders(method.encoder, untrained),
            Stage(step, method.warmup_steps, finished=True, warm=history.stage.warm),
            training.hardware,
            config,
            history.unknown_history,
            Objective(method, setting, data.views, data.positives()),
            teacher=method.teacher if isinstance(method, Student) else None,
            choice=choice,
        )(findings, monitor)
        writer.finish(loggers, step, scores, verdict, logged, monitor.verdict)
