"""`crl finetune`."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import ClassifierMonitor
from crl_lightning.cluster import global_rank
from crl_lightning.commands.reading import reading_rules
from crl_lightning.commands.supervised_start import Inputs, SupervisedStart, datamodule_options
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.plugins import Plugins, build_plugins
from crl_lightning.config.resolve import resolve_supervised, resolve_views
from crl_lightning.config.schema import FinetuneConfig, PretrainConfig
from crl_lightning.data import Corpus, RegularizedDataModule, SupervisedDataModule, load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.corpus import is_same_source
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.engine.scoring import score_finetuned
from crl_lightning.engine.training import Training, ignored_settings
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.global_state import keeping_global_state
from crl_lightning.methods import (
    FineTune,
    RegularizationConfig,
    Regularized,
    build_method,
)
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.randomness import seed_torch
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.run import Run
from crl_lightning.runs.state import USERS_METHOD, Pretraining, RunState
from crl_lightning.runs.writer import RunWriter, conclude

SCRATCH = "scratch"
_EPOCHS, _LAYER_DECAY = 30, 0.75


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
    plugins = build_plugins(start.config)
    with running_on(start.config.devices, start.config.trainer) as hardware:
        writer = _finetune(start, hardware, plugins)
        return conclude(writer.folder, writer.finished)


class _Job(NamedTuple):
    """What is to be trained, and the lines to print about it."""

    config: FinetuneConfig
    module: FineTune
    data: SupervisedDataModule
    corpus: Corpus
    state: RunState
    facts: dict[str, str]


def _finetune(
    start: SupervisedStart[FinetuneConfig],
    hardware: Hardware,
    plugins: Plugins,
    within: Path | None = None,
    split: Corpus | None = None,
) -> RunWriter:
    """A run `within` another takes that one's `split`, which unlabelled images may have changed."""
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
    build = _supervised if config.unlabeled is None else _regularized
    job = build(start, replace(inputs, config=config, corpus=corpus), encoder, spec, hardware)
    if start.earlier is None:
        start.given.refuse_ignored_flags(ignored_settings(job.module, config.trainer))

    with RunWriter.open_run(job.state, job.data.corpus, start.earlier) as writer:
        if not writer.finished:
            training = Training(
                job.config, hardware, job.module, job.data, writer, *plugins, within
            )
            baseline = None
            if config.scratch:
                announce({"scratch": "first, the same steps from random weights"})
                scratch = _from_scratch(start.given, job.config, corpus)
                baseline = _finetune(
                    scratch, hardware, Plugins([], []), writer.folder, job.corpus
                ).folder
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


def _supervised(
    start: SupervisedStart[FinetuneConfig],
    inputs: Inputs[FinetuneConfig],
    encoder: Encoder,
    spec: EncoderSpec,
    hardware: Hardware,
) -> _Job:
    """Return the job that trains on the labels alone."""
    corpus, fraction = inputs.corpus, inputs.config.label_fraction
    config = resolve_supervised(inputs.config, corpus, hardware, _EPOCHS, fraction)
    options = datamodule_options(config, encoder, hardware)
    data = SupervisedDataModule(corpus, label_fraction=fraction, **options)
    decay = cast(float, config.layer_decay)
    module = FineTune(encoder, len(data.classes), config.optimizer, decay, config.label_smoothing)
    return _Job(config, module, data, corpus, inputs.first_state(config, spec, data.corpus), {})


def _regularized(
    start: SupervisedStart[FinetuneConfig],
    inputs: Inputs[FinetuneConfig],
    encoder: Encoder,
    spec: EncoderSpec,
    hardware: Hardware,
) -> _Job:
    """Return the job that also minimises a method's loss on the unlabelled images."""
    config, source, labeled, earlier = inputs.config, inputs.source, inputs.corpus, start.earlier
    same = config.method.get("name", source.method["name"]) == source.method["name"]
    asked = {**(source.method if same else {}), **config.method}
    config = replace(config, method=parse_settings(PretrainConfig, {"method": asked}).method)
    name = config.method["name"]
    seed_torch(config.seed)
    method = build_method(config.method, encoder, config.optimizer)
    new_head = earlier is None and not (same and source.load_head(method))
    if earlier is None:
        views = resolve_views(start.given, source.pretraining.config, encoder, method.default_views)
        config = replace(config, unlabeled_views=views)

    data_index, unlabeled = labeled.labeled, start.given.source(config, "unlabeled")
    if not is_same_source(unlabeled, data_index):
        data_index = open_index(unlabeled, rules=reading_rules(config, labeled.split, earlier))
    corpus = load_corpus(
        data_index,
        labeled.labeled,
        use_groups=method.datamodule_class.uses_groups,
        split_seed=config.split_seed,
        inherited=labeled.split,
        resumed=earlier.state.split if earlier else None,
    )
    require(
        corpus.groups is None or corpus.groups.names,
        f"{name} draws pairs from groups, and {data_index.name} has none. Use class folders or a "
        "group column, or another --method.",
    )
    config = resolve_supervised(config, corpus, hardware, _EPOCHS, config.label_fraction)
    data = RegularizedDataModule(
        corpus,
        method.datamodule,
        unlabeled_batch_size=config.regularization.batch_size,
        unlabeled_views=config.unlabeled_views,
        label_fraction=config.label_fraction,
        **datamodule_options(config, encoder, hardware),
    )
    rule = replace(config.regularization, batch_size=data.unlabeled.batch_size)
    config, decay = replace(config, regularization=rule), cast(float, config.layer_decay)
    classes = len(data.classes)
    module = Regularized(method, classes, config.optimizer, rule, decay, config.label_smoothing)

    state = inputs.first_state(config, spec, data.corpus, corpus.fingerprint())
    if "." in name and not source.pretraining.unknown_history:
        state = replace(
            state, pretraining=replace(source.pretraining, unknown_history=USERS_METHOD)
        )
    weight = f"at a weight of {rule.weight:g}"
    if rule.threshold is not None:
        weight = f"kept under {rule.threshold:g}, from a weight of {rule.weight:g}"
    amount, head = data.unlabeled.describe()["amount"], " with a new head" * new_head
    facts = {
        "unlabelled": f"{amount} in {config.unlabeled}, {rule.batch_size} a step",
        "their loss": f"{name}{head}, {weight}; {config.unlabeled_views.describe()}",
    }
    return _Job(config, module, data, corpus, state, facts)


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
    """Run on each rank. `baseline` is the folder of the run from random weights, if any."""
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
