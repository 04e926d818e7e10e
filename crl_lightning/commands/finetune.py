"""`crl finetune`."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import ClassifierMonitor
from crl_lightning.cluster import global_rank
from crl_lightning.commands.finetune_jobs import regularized_job, supervised_job
from crl_lightning.commands.supervised_start import SupervisedStart
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.plugins import Plugins, build_plugins
from crl_lightning.config.resolve import resolve_views
from crl_lightning.config.schema import FinetuneConfig
from crl_lightning.data import Corpus
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.engine.scoring import score_finetuned
from crl_lightning.engine.training import Training, ignored_settings
from crl_lightning.files import plain
from crl_lightning.global_state import keeping_global_state
from crl_lightning.methods import FineTune, RegularizationConfig
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.recovery import is_finished
from crl_lightning.runs.run import Run
from crl_lightning.runs.state import Pretraining
from crl_lightning.runs.writer import RunWriter, conclude

SCRATCH = "scratch"
_LAYER_DECAY = 0.75


@keeping_global_state()
def finetune(
    run: str | os.PathLike[str] | None = None,
    *,
    config: FinetuneConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Run:
    """Train the whole network on labels, and score it beside a linear probe of its start.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `FinetuneConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `FinetuneConfig` that override `config`.
    """
    given = Given.read(FinetuneConfig, config, settings, run=run, encoder=encoder)
    start = SupervisedStart.read(given)
    plugins = build_plugins(start.config, is_finished(start.earlier))
    with running_on(start.config.devices, start.config.trainer) as hardware:
        writer = _finetune(start, hardware, plugins)
        return conclude(writer.folder, writer.finished)


def _finetune(
    start: SupervisedStart[FinetuneConfig],
    hardware: Hardware,
    plugins: Plugins,
    within: Path | None = None,
    split: Corpus | None = None,
) -> RunWriter:
    """Fine-tune and score. A run `within` another takes its `split`, which `--unlabeled` shapes."""
    inputs = start.open(hardware)
    config, source = inputs.config, inputs.source
    corpus = split or replace(inputs.corpus, split=replace(inputs.corpus.split, used_labels=True))
    if start.earlier is None:
        encoder, spec = source.continued(config.image_size, config.stem, config.encoder_args)
        config = _with_defaults(start.given, config, source.pretraining, encoder)
    else:
        encoder, spec = source.untrained(), source.spec
    if config.freeze_batchnorm:
        encoder.freeze_batchnorm()
    build = supervised_job if config.unlabeled is None else regularized_job
    job = build(start, replace(inputs, config=config, corpus=corpus), encoder, spec, hardware)
    if start.earlier is None:
        start.given.refuse_ignored_flags(ignored_settings(job.module, config.trainer))

    with RunWriter.open_run(job.state, job.data.corpus, start.earlier) as writer:
        if not writer.finished:
            training = Training(job.config, hardware, job.module, job.data, writer, plugins, within)
            baseline = None
            if config.scratch:
                announce({"scratch": "first, the same steps from random weights"})
                scratch = _from_scratch(start.given, job.config, corpus)
                baseline = Path(str(scratch.config.out))
                _finetune(scratch, hardware, Plugins(), writer.folder, job.corpus)
                training.hardware = replace(hardware, since=time.time())
            announce(training.facts(f"fine-tuning, layer decay {config.layer_decay:g}"))
            announce(job.facts)
            launch(partial(_train_and_score, training, baseline), hardware)
        return writer


def _with_defaults(
    given: Given[FinetuneConfig], config: FinetuneConfig, before: Pretraining, encoder: Encoder
) -> FinetuneConfig:
    """Return the config with the settings that depend on how the encoder was pretrained."""
    stage, frozen, decay = before.stage, config.freeze_batchnorm, config.layer_decay
    usual_decay = _LAYER_DECAY if stage.step or stage.warm else 1.0
    gentle = (stage.warm and before.unknown_history) or not batch_norms(encoder)
    return replace(
        config,
        freeze_batchnorm=bool(before.config.freeze_batchnorm) if frozen is None else frozen,
        layer_decay=usual_decay if decay is None else decay,
        optimizer=config.optimizer.completed(slower=(4 if gentle else 1) / encoder.pace),
        views=resolve_views(given, before.config, encoder),
    )


def _from_scratch(
    given: Given[FinetuneConfig], config: FinetuneConfig, corpus: Corpus
) -> SupervisedStart[FinetuneConfig]:
    """Return the same labels, batches and views, at the learning rate for random weights."""
    config = replace(
        config,
        out=os.path.join(str(config.out), SCRATCH),
        optimizer=replace(config.optimizer, lr=None),
        scratch=False,
        reinitialize=True,
        layer_decay=1.0,
        freeze_batchnorm=False,
        unlabeled=None,
        teacher=None,
        method={},
        unlabeled_views=ViewsConfig(),
        regularization=RegularizationConfig(),
        callbacks=[],
        loggers=[],
    )
    datasets = {"data": corpus.labeled}
    return SupervisedStart.read(
        replace(given, settings=plain(config), flags=frozenset(), datasets=datasets)
    )


def _train_and_score(training: Training[FinetuneConfig, FineTune], baseline: Path | None) -> None:
    """Train and score, beside any `baseline` run from random weights. Every rank runs this."""
    findings = training.writer.findings()
    with training.logging(findings) as loggers:
        monitor = ClassifierMonitor(training.config.check_every_n_steps, findings.add, compare=True)
        step, logged = training.fit(loggers, monitor, [monitor])
        assert monitor.verdict is not None and monitor.frozen_head is not None
        scores = score_finetuned(training, findings, monitor.frozen_head)
        if baseline is not None and global_rank() == 0:
            for name, value in Run(baseline).summary.items():
                if name.startswith("finetune/"):
                    scores[name.replace("finetune", SCRATCH)] = value
        if (slack := logged.get("regularization/slack")) is not None:
            scores["regularization/met"] = slack >= 0
        lead = scores["finetune/top1"] - scores["frozen/top1"]
        verdict = monitor.verdict.with_test_result({"fine-tuning": lead})
        if global_rank() == 0:
            findings.add(verdict)
        training.writer.finish(loggers, step, scores, verdict, logged, monitor.verdict)
