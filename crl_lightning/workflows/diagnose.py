"""`crl diagnose`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crl_lightning.data import load_corpus
from crl_lightning.data.catalog import open_catalog, source_name
from crl_lightning.data.corpus import check_classes
from crl_lightning.data.embeddings import read_embeddings
from crl_lightning.data.positives import EXAMPLES, POSITIVES, Positives, distinct_rows
from crl_lightning.data.samplers import Rho
from crl_lightning.data.sources import Source
from crl_lightning.data.sources.listing import canonical
from crl_lightning.errors import require
from crl_lightning.evaluation.bounds import Setting
from crl_lightning.evaluation.embeddings import Embeddings
from crl_lightning.evaluation.representation import DEFAULT_NEGATIVES, Contrast
from crl_lightning.evaluation.verdict import verdict_alone
from crl_lightning.evaluation.watch import method_setting
from crl_lightning.reporting.findings import Findings
from crl_lightning.workflows.caller import keeping_global_state
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.config import DiagnoseConfig
from crl_lightning.workflows.describing import describe_data
from crl_lightning.workflows.folder import choose_folder, hold
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.output import (
    announce,
    conclude,
    scoring_facts,
    verdict_scores,
    write_config,
    write_summary,
)
from crl_lightning.workflows.reading import (
    refuse_idle_range,
    rules_for,
    take_labeled_data,
    with_held_out,
)
from crl_lightning.workflows.run import Run
from crl_lightning.workflows.scoring import Assessment, Training
from crl_lightning.workflows.settings import (
    command_settings,
    detach_datasets,
    restore_method,
    source_run,
)


@keeping_global_state()
def diagnose(
    run: str | os.PathLike[str] | None = None,
    *,
    config: DiagnoseConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | None = None,
    **settings: Any,
) -> Run:
    """Write the bounds, certificates, health and verdict of a run, or of a file of embeddings.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `DiagnoseConfig`.
        encoder: The module, if the run's cannot be rebuilt from its class path.
        settings: Fields of `DiagnoseConfig` that override `config`.
    """
    datasets = detach_datasets(settings)
    chosen = command_settings(DiagnoseConfig, run, config, settings)
    require(
        bool(chosen.run) != bool(chosen.embeddings) and not str(chosen.run).endswith(".npz"),
        "Give either a run's folder, or --embeddings and an .npz file.",
    )
    chosen.out = choose_folder(chosen.out, "diagnose")
    if chosen.embeddings:
        _diagnose_file(chosen, Path(source_name(chosen.embeddings)))
    else:
        with command(chosen.devices, chosen.trainer) as hardware:
            _diagnose_run(chosen, hardware, datasets, encoder)
    return Run(chosen.out)


def _diagnose_file(config: DiagnoseConfig, path: Path) -> None:
    require(
        config.data is None, "--data goes with a run. The labels of embeddings are in their file."
    )
    file = read_embeddings(path, config.normalize)
    catalog, config.embeddings = file.catalog, str(path)
    if catalog.classes:
        check_classes(catalog, "Correct its labels, or leave them out.")
    embeddings = Embeddings.split(file, config.split_seed)
    limit = 1.0 if config.normalize else config.norm_limit
    default = Setting(1.0, Contrast(DEFAULT_NEGATIVES), norm_limit=limit)
    setting = _chosen_setting(default, config, catalog.classes)
    with hold(config) as folder:
        rows, width = file.values.shape
        announce({"embeddings": f"{rows:,} x {width:,}, {len(catalog.classes):,} classes"})
        check = embeddings.check()
        verdict = verdict_alone(check)
        scores = {
            k if k.startswith("health/") else f"monitor/{k}": v for k, v in check.scores.items()
        }
        scores |= embeddings.bounds(setting) | embeddings.certificates(setting, config.certificate)
        if global_rank() == 0:
            write_config(folder, config)
            Findings(folder, scoring_facts(embeddings.corpus), names=file.names).add(verdict, check)
            write_summary(folder, scores | verdict_scores(verdict))
        conclude(folder)


def _diagnose_run(
    config: DiagnoseConfig,
    hardware: Hardware,
    datasets: dict[str, Source],
    backbone: nn.Module | None,
) -> None:
    require(
        not config.normalize and config.norm_limit is None,
        "--normalize and --norm_limit go with --embeddings. A run's own method decides both.",
    )
    source = source_run(config)
    encoders = source.encoders(backbone)
    method, earlier = restore_method(source, encoders.trained)
    if not (given := config.data):
        take_labeled_data(config, source)
    data = with_held_out(datasets.get("data", str(config.data)), config, datasets)
    catalog = open_catalog(data, rules=rules_for(config, source.split))
    refuse_idle_range(config, catalog)
    corpus = load_corpus(
        catalog,
        catalog if catalog.classes and given else None,
        split_seed=config.split_seed,
        inherited=source.split,
        earlier_data=source.unsearched_data(catalog.name),
    )
    config.data = catalog.name
    ranks = (earlier.devices or 1) * (earlier.trainer.num_nodes or 1)
    contrast = method.contrast(earlier.batch_size or 2, ranks)
    setting = _chosen_setting(method_setting(method, contrast), config, catalog.classes)
    positives = None
    if setting.contrast.of_views:  # other positives come from groups that this data need not have
        rows = distinct_rows(catalog, corpus.unreported_rows(), EXAMPLES)
        size = encoders.trained.image_size
        positives = Positives.of_images(catalog, rows, earlier.views, size, POSITIVES)
    assessment = Assessment(
        corpus,
        encoders,
        source.stage,
        hardware,
        config.certificate,
        source.outside,
        Training(method, setting, earlier.views, positives),
        seed=config.seed,
        batch_size=config.batch_size,
        workers=config.trainer.workers,
        progress=config.trainer.progress,
    )
    with hold(config) as folder:
        announce({"run": config.run, **describe_data(corpus), "hardware": hardware})
        launch(partial(_assess, assessment, config, folder), hardware)
        conclude(folder)


def _assess(assessment: Assessment, config: DiagnoseConfig, folder: Path) -> None:
    corpus = assessment.corpus
    if global_rank() == 0:
        write_config(folder, config)
    scores, verdict, _ = assessment(Findings(folder, scoring_facts(corpus)))
    if global_rank() == 0:
        facts = {"step": assessment.stage.step, "used_labels": corpus.split.used_labels}
        write_summary(folder, facts | scores | verdict_scores(verdict))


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
