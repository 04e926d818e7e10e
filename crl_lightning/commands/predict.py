"""`crl predict`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from crl_lightning.commands.inference import (
    Sink,
    encode_all,
    in_full_precision,
    output_file,
    read_inputs,
    skipped_note,
)
from crl_lightning.commands.reading import named_run
from crl_lightning.config.given import Given
from crl_lightning.config.resolve import requested_config
from crl_lightning.config.schema import PredictConfig
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.engine.launch import launch
from crl_lightning.errors import UserError, needing_room
from crl_lightning.evaluation.features import Features
from crl_lightning.files import atomic_write
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting import terminal
from crl_lightning.runs.run import Classifier
from crl_lightning.spreadsheet import as_text, csv_bytes

_HEADER = re.compile(rb"path,class,probability(,class_\d+,probability_\d+)*\r?\n")


@keeping_global_state()
def predict(
    run: str | os.PathLike[str] | None = None,
    *,
    config: PredictConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | None = None,
    **settings: Any,
) -> Path:
    """Write the likeliest classes of every readable input, in input order, to a CSV file.

    Args:
        run: The folder or checkpoint of a probe or a fine-tuning, or the `Run` that it returned.
        config: A YAML file or a `PredictConfig`.
        encoder: The module, if the run's cannot be rebuilt from its class path.
        settings: Fields of `PredictConfig` that override `config`; `data` and `out` are required.
    """
    given = Given.read(PredictConfig, config, settings, run=run, encoder=encoder)
    chosen = requested_config(given)
    if not chosen.run or (source := named_run(chosen)) is None:
        raise UserError(
            "Predictions need a classifier, which an encoder alone lacks. Fit one with crl probe "
            "or crl finetune, and give its --out folder."
        )
    with in_full_precision(chosen) as hardware:
        out = output_file(chosen.out, ".csv", _holds_predictions, "predictions")
        if (classifier := source.classifier) is None:
            raise UserError(
                f"{source.path} has no classifier. Fit one with crl probe or crl finetune, and "
                "give its --out."
            )
        data_index = read_inputs(given, chosen, source)
        if out.exists() and os.path.exists(data_index.name) and out.samefile(data_index.name):
            raise UserError(f"{out} is the data itself. Choose another --out.")
        writer = partial(_writing, out, data_index, classifier, chosen.top)
        launch(
            partial(encode_all, source.encoder(encoder), data_index, chosen, hardware, writer),
            hardware,
        )
    return out


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_HEADER.fullmatch(file.readline(2**20)))


@contextmanager
def _writing(out: Path, data_index: DataIndex, classifier: Classifier, top: int) -> Iterator[Sink]:
    out.parent.mkdir(parents=True, exist_ok=True)
    inputs, classes = data_index.inputs, [as_text(name) for name in classifier.classes]
    top, written = min(top, len(classes)), 0
    endings = ["", *(f"_{place}" for place in range(2, top + 1))]
    with needing_room(out), atomic_write(out) as file:

        def sink(features: Features) -> None:
            nonlocal written
            with torch.autocast("cpu", enabled=False):
                chances, choices = classifier.head(features.values).softmax(dim=1).topk(top)
            lines = []
            for row, *best in zip(
                *(t.tolist() for t in (features.rows, choices, chances)), strict=True
            ):
                cells = [(classes[index], f"{p:.6g}") for index, p in zip(*best, strict=True)]
                name = as_text(inputs.path(row) or inputs.name(row))
                lines.append([name, *(cell for pair in cells for cell in pair)])
            file.write(csv_bytes(lines))
            written += len(lines)

        header = ["path", *(name + end for end in endings for name in ("class", "probability"))]
        file.write(csv_bytes([header]))
        yield sink
    terminal.say(f"Saved {written:,} predictions to {out}{skipped_note(data_index, written)}")
