"""`crl inspect`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from crl_lightning.augment import ViewsConfig
from crl_lightning.commands.pretrain_start import PretrainStart
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import (
    resolve_config,
)
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.data.indexing.data_index import DataIndex, open_indexes, source_name
from crl_lightning.data.indexing.scan import DECODED_BYTES, DECODED_FILES
from crl_lightning.data.indexing.survey import Duplicates, Survey
from crl_lightning.data.processes.workers import reporting_lost_workers
from crl_lightning.data.sampling.positives import Positives, distinct_rows
from crl_lightning.data.splitting.corpus import Corpus, load_corpus
from crl_lightning.errors import UserError, needing_room, require
from crl_lightning.global_state import keeping_global_state
from crl_lightning.networks.encoder import to_uint8
from crl_lightning.reporting.data_facts import describe_labels
from crl_lightning.reporting.inspection import (
    Inspection,
    is_ours,
    print_inspection,
    write_inspection,
)

PAGE = "inspect.html"
_IMAGES, _VIEWS, _SHOWN_SIZE = 8, 6, (256, 256)
_MOST = 0.9


@keeping_global_state()
@reporting_lost_workers()
def inspect(
    config: PretrainConfig | str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Inspection:
    """Count and check the data of a pretraining, and draw the views that it would see.

    Args:
        config: As for `pretrain`.
        out: An .html file, a folder for one, or a .png file for the views alone.
        settings: As for `pretrain`.
    """
    start = PretrainStart.read(config, settings)
    path = _choose_file(out, start.sources)
    hardware = Hardware.choose(start.config.devices, start.config.trainer)
    data_indexes = open_indexes(start.sources, start.rules, thorough=True)
    surveys = [Survey.of(data_index) for data_index in data_indexes]
    problems = [
        problem for pair in zip(data_indexes, surveys, strict=True) for problem in _problems(*pair)
    ]

    # A run does not compare the pixels of a large source, so this split must not either.
    as_run = [each if each.decoded else each.by_bytes() for each in data_indexes]
    corpus: Corpus | None = None
    try:
        corpus = drawn = start.load_corpus(as_run)
    except UserError as error:
        problems.append(f"A run would stop: {error}")
        drawn = load_corpus(
            replace(as_run[0], labels=np.full(len(as_run[0]), -1), classes=[], doubt="")
        )
    chosen = resolve_config(start.given, start.stored, drawn, hardware)
    size = cast(int, chosen.image_size)
    training = {"views": f"{size} px, {chosen.views.describe()}"}
    if corpus is not None:
        trained = f"on {len(corpus.pretrain_rows):,} of {len(corpus.data):,} images"
        training = {"training": trained, "labels": describe_labels(corpus), **training}
    if surveys[0].grey >= _MOST and start.config.views == ViewsConfig():
        problems.append("The images are grey. Consider --views.preset grey.")

    labeled = surveys[1] if len(surveys) > 1 else None
    duplicates = Duplicates.of(data_indexes, corpus, drawn.split)
    found = Inspection(surveys[0], labeled, duplicates, training, problems, path)
    with needing_room(path):
        write_inspection(found, _strips(drawn, chosen.views, size))
    print_inspection(found)
    return found


def _choose_file(out: str | os.PathLike[str] | None, sources: list[Any]) -> Path:
    path = Path(out or PAGE).expanduser().absolute()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm", ".png"):
        require(
            path.is_dir() or not (path.suffix or path.exists()),
            "Give --out a folder, or a file name that ends in .html or .png.",
        )
        path /= PAGE
    folders = [Path(source).resolve() for source in map(source_name, sources)]
    require(
        path.suffix.lower() != ".png" or not any(map(path.resolve().is_relative_to, folders)),
        f"{path} would become one of the images. Choose an --out outside the data.",
    )
    require(not path.exists() or is_ours(path), f"{path} exists. Choose another --out.")
    return path


def _problems(data_index: DataIndex, survey: Survey) -> list[str]:
    problems, name = [], data_index.name
    if len(survey.unreadable) > data_index.inputs.ledger.limit:
        problems.append(
            f"A run would stop: more than 10 images of {name}, and more than 1%, are "
            "unreadable. Repair or remove them."
        )
    if survey.dark >= _MOST:
        problems.append(
            f"The images of {name} are almost black. If they have more than 8 bits, give "
            "their --pixel_range."
        )
    if not data_index.decoded:
        problems.append(
            f"{name} has over {DECODED_FILES:,} images or {DECODED_BYTES // 2**30} GiB, so "
            "a run finds damaged files only when it loads them."
        )
    return problems


def _strips(corpus: Corpus, views: ViewsConfig, size: int) -> list[list[np.ndarray]]:
    """Return some training images, each followed by its views."""
    data_index = corpus.data
    rows = distinct_rows(data_index, corpus.rows_for_health(), _IMAGES)
    sample = Positives.of_images(data_index, rows, views, size, _VIEWS)
    batch = sample[0]
    drawn = to_uint8(sample.render(batch, torch.device("cpu"))).transpose(0, 1)
    return [
        [data_index.images.open(row, _SHOWN_SIZE), *strip]
        for row, strip in zip(batch.host.rows.tolist(), drawn.numpy(), strict=True)
    ]
