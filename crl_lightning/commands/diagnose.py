"""`crl diagnose`: measure the bounds, certificates and health of a run or of embeddings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crl_lightning.commands.reading import (
    encoder_as_run,
    named_run,
    reading_rules,
    refuse_idle_range,
    scored_like,
)
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import requested_config
from crl_lightning.config.schema import DiagnoseConfig
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.sampling.positives import EXAMPLES, POSITIVES, Positives, distinct_rows
from crl_lightning.data.sampling.samplers import Rho
from crl_lightning.data.sources.listing import canonical
from crl_lightning.data.splitting.corpus import check_classes
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.engine.scoring import FinalEvaluator, Objective, diagnose_embeddings
from crl_lightning.errors import require
from crl_lightning.evaluation.bounds import Setting
from crl_lightning.evaluation.embeddings import Embeddings
from crl_lightning.evaluation.evaluator import method_setting
from crl_lightning.evaluation.representation import DEFAULT_NEGATIVES, Contrast
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting.data_facts import describe_data
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.folder import choose_folder
from crl_lightning.runs.run import Run
from crl_lightning.runs.writer import ResultWriter, conclude


@keeping_global_state()
def diagnose(
    run: str | os.PathLike[str] | None = None,
    *,
    config: DiagnoseConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Run:
    """Write the bounds, certificates, health and verdict of a run, an encoder or embeddings.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `DiagnoseConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `DiagnoseConfig` that override `config`.
    """
    given = Given.read(DiagnoseConfig, config, settings, run=run, encoder=encoder)
    asked = requested_config(given)
    require(
        bool(asked.run or asked.encoder) != bool(asked.embeddings)
        and not str(asked.run).endswith(".npz"),
        "Give either a run's folder, or --embeddings and an .npz file, or --encoder.",
    )
    asked = replace(asked, out=choose_folder(asked.out, "diagnose"))
    if asked.embeddings:
        return _diagnose_file(asked)
    with running_on(asked.devices, asked.trainer) as hardware:
        return _diagnose_run(given, asked, hardware)


def _diagnose_file(config: DiagnoseConfig) -> Run:
    require(
        config.data is None, "--data goes with a run. The labels of embeddings are in their file."
    )
    config.refuse_encoder("does not go with --embeddings")
    file = read_embeddings(Path(str(config.embeddings)), config.normalize)
    if classes := file.data_index.classes:
        check_classes(file.data_index, "Correct its labels, or leave them out.")
    embeddings = Embeddings.split(file, config.split_seed)
    limit = 1.0 if config.normalize else config.norm_limit
    default = Setting(1.0, Contrast(DEFAULT_NEGATIVES), norm_limit=limit)
    setting = _chosen_setting(default, config, classes)
    with ResultWriter.open(config, embeddings.corpus) as writer:
        rows, width = file.values.shape
        announce({"embeddings": f"{rows:,} x {width:,}, {len(classes):,} classes"})
        findings = writer.findings(file.names)
        writer.write_summary(diagnose_embeddings(embeddings, config, setting, findings).summary)
        return conclude(writer.folder)


def _diagnose_run(given: Given[DiagnoseConfig], asked: DiagnoseConfig, hardware: Hardware) -> Run:
    require(
        not asked.normalize and asked.norm_limit is None,
        "--normalize and --norm_limit go with --embeddings. A run's own method decides both.",
    )
    run = named_run(asked)
    config = scored_like(asked, run) if run else asked
    encoders = run.source(given.module).encoders() if run else None  # before a long scan
    require(config.data is not None, "There is no data. Give --data.")
    rules = reading_rules(config, run.state.split if run else None)
    data_index = open_index(given.source_with_splits(config), rules=rules)
    refuse_idle_range(config, data_index)
    run = run or encoder_as_run(config, given.module, data_index.inputs, hardware.accelerator)
    source = run.source(given.module)
    encoders = encoders or source.encoders()
    method, before = source.restore_method(encoders.trained)
    corpus = load_corpus(
        data_index,
        data_index if data_index.classes and asked.data else None,
        split_seed=config.split_seed,
        inherited=source.split,
        earlier_data=run.unsearched_data(data_index.name),
    )
    ranks = (before.devices or 1) * (before.trainer.num_nodes or 1)
    contrast = method.contrast(before.batch_size or 2, ranks)
    setting = _chosen_setting(method_setting(method, contrast), config, data_index.classes)
    positives = None
    if setting.contrast.of_views:  # other positives come from groups that this data need not have
        rows = distinct_rows(data_index, corpus.rows_for_health(), EXAMPLES)
        size = encoders.trained.image_size
        positives = Positives.of_images(data_index, rows, before.views, size, POSITIVES)
    evaluator = FinalEvaluator(
        corpus,
        encoders,
        source.pretraining.stage,
        hardware,
        config,
        source.pretraining.unknown_history,
        Objective(method, setting, before.views, positives),
        batch_size=config.batch_size,
    )
    with ResultWriter.open(config, corpus) as writer:
        what = {"run": config.run} if config.run else {"encoder": config.encoder}
        announce({**what, **describe_data(corpus), "hardware": hardware})
        launch(partial(_score, evaluator, writer), hardware)
        return conclude(writer.folder)


def _score(evaluator: FinalEvaluator, writer: ResultWriter) -> None:
    """Evaluate the encoder and write the summary. Every rank runs this."""
    facts = {"step": evaluator.stage.step, "used_labels": writer.facts.used_labels}
    writer.write_summary(facts | evaluator(writer.findings()).summary)


def _chosen_setting(default: Setting, config: DiagnoseConfig, classes: Sequence[str]) -> Setting:
    contrast = default.contrast
    return replace(
        default,
        temperature=config.temperature or default.temperature,
        contrast=contrast._replace(images=config.k, views=1) if config.k else contrast,
        loss=config.loss or default.loss,
        mode=config.mode,
        rho=_class_weights(config.rho, classes),
    )


def _class_weights(rho: Rho, classes: Sequence[str]) -> Tensor | None:
    if not isinstance(rho, Mapping):
        return torch.ones(len(classes), dtype=torch.float64) if rho == "uniform" else None
    declared = {canonical(str(name)): weight for name, weight in rho.items()}
    odd = sorted(declared.keys() ^ set(classes))
    require(not odd, f"rho and the data differ in the classes {odd[:5]}. Give each class a weight.")
    weights = np.array([declared[name] for name in classes], float)
    require(((weights > 0) & np.isfinite(weights)).all(), "rho needs positive weights.")
    return torch.from_numpy(weights)
