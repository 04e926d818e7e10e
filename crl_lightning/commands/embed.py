"""`crl embed`."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from crl_lightning.commands.inference import (
    Sink,
    encode_all,
    in_full_precision,
    output_file,
    read_inputs,
    skipped_note,
)
from crl_lightning.commands.reading import encoder_as_run, named_run
from crl_lightning.config.given import Given
from crl_lightning.config.resolve import requested_config
from crl_lightning.config.schema import EmbedConfig
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.embeddings import UNUSED
from crl_lightning.data.splitting.record import Role
from crl_lightning.engine.launch import launch
from crl_lightning.errors import UserError, needing_room
from crl_lightning.evaluation.features import Features
from crl_lightning.files import atomic_write
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting import terminal
from crl_lightning.runs.run import Run

_ARRAYS = {"embeddings", "paths", "rows", "labels", "classes", "split", "groups", "used_labels"}
# The archive's comment. Unlike an array, it does not pass into a file that a user saves from ours.
_MARK = b"Written by crl embed"


@keeping_global_state()
def embed(
    run: str | os.PathLike[str] | None = None,
    *,
    config: EmbedConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Path:
    """Write the encoder's features of every readable input, in input order, to an `.npz` file.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or an `EmbedConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `EmbedConfig` that override `config`; `data` and `out` are required.
    """
    given = Given.read(EmbedConfig, config, settings, run=run, encoder=encoder)
    chosen = requested_config(given)
    source = named_run(chosen)
    with in_full_precision(chosen) as hardware:
        out = output_file(chosen.out, ".npz", _is_earlier_output, "the output of crl embed")
        trained = source.encoder(given.module) if source else None  # before a long scan
        data_index = read_inputs(given, chosen, source)
        source = source or encoder_as_run(
            chosen, given.module, data_index.inputs, hardware.accelerator
        )
        trained = source.encoder() if trained is None else trained
        writer = partial(_writing, out, data_index, trained.width, _splits(data_index, source))
        launch(partial(encode_all, trained, data_index, chosen, hardware, writer), hardware)
    return out


def _is_earlier_output(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with np.load(path) as arrays:
        return arrays.zip.comment == _MARK and set(arrays) <= _ARRAYS


def _splits(data_index: DataIndex, source: Run) -> dict[str, np.ndarray]:
    """Return the split of a probe of the run, so that a probe of the file tests on no seen row."""
    try:
        corpus = load_corpus(data_index, data_index, inherited=source.state.split)
    except UserError:  # there is nothing to score
        return {}
    held = [corpus.roles == role for role in (Role.TEST, Role.VALIDATION)]
    # A row with no label is unused too, but only a tie to a held-out row makes it unsafe.
    unit_roles = corpus.split.roles[np.searchsorted(corpus.split.hashes, data_index.hashes)]
    tied = unit_roles >= Role.VALIDATION
    arrays = {"split": np.select([*held, tied], ["test", "val", UNUSED], "train")}
    if data_index.groups.names or corpus.split.joined.any():
        arrays["groups"] = corpus.units(np.arange(len(data_index)))
    if corpus.split.used_labels:
        arrays["used_labels"] = np.array(True)
    return arrays


@contextmanager
def _writing(
    out: Path, data_index: DataIndex, width: int, splits: dict[str, np.ndarray]
) -> Iterator[Sink]:
    """Keep the features in a temporary file, since an array's header needs their number."""
    out.parent.mkdir(parents=True, exist_ok=True)
    read = np.zeros(len(data_index), bool)
    with needing_room(out), tempfile.TemporaryFile(dir=out.parent) as spool:

        def sink(features: Features) -> None:
            spool.write(features.values.numpy().astype("<f4").tobytes())
            read[features.rows.numpy()] = True

        yield sink
        rows = np.flatnonzero(read)
        with atomic_write(out) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = _MARK
            with archive.open("embeddings.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), width)}
                np.lib.format.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)
            kept = {name: array[rows] if array.ndim else array for name, array in splits.items()}
            for name, array in (_descriptions(data_index, rows) | kept).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    note = skipped_note(data_index, len(rows))
    terminal.say(f"Saved {len(rows):,} embeddings of width {width} to {out}{note}")


def _descriptions(data_index: DataIndex, rows: np.ndarray) -> dict[str, np.ndarray]:
    inputs, arrays = data_index.inputs, {}
    paths = [inputs.path(row) for row in rows.tolist()]
    if any(paths):
        arrays["paths"] = np.array([path or "" for path in paths])
    if len(rows) < len(inputs.items) and not all(paths):  # or nothing would tell whose a row is
        arrays["rows"] = inputs.indices[rows]
    if data_index.classes:
        arrays |= {"labels": data_index.labels[rows], "classes": np.array(data_index.classes)}
    return arrays
