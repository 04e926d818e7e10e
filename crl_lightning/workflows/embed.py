"""`crl embed`."""

import os
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pytorch_lightning as pl
from torch import nn
from torch.utils.data import DataLoader

from crl_lightning.data.catalog import Catalog, open_catalog
from crl_lightning.data.labeled import LabeledBatch, scoring_loader
from crl_lightning.errors import require
from crl_lightning.evaluation.features import Features, collect, encode
from crl_lightning.files import atomic_write
from crl_lightning.networks import Encoder
from crl_lightning.reporting import terminal
from crl_lightning.workflows.config import EmbedConfig
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.settings import command_settings, detach_datasets, source_run


def embed(
    run: str | os.PathLike[str] | None = None,
    *,
    config: EmbedConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | None = None,
    **settings: Any,
) -> Path:
    """Write the encoder's features of every readable image, in input order, to an `.npz` file.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or an `EmbedConfig`.
        encoder: The module, if the run's cannot be rebuilt from its class path.
        settings: Fields of `EmbedConfig` that override `config`; `data` and `out` are required.
    """
    datasets = detach_datasets(settings)
    chosen = command_settings(EmbedConfig, run, config, settings)
    source = source_run(chosen)
    require(chosen.data is not None, "There are no images to embed. Give --data.")
    out = Path(chosen.out or "").expanduser()
    require(out.suffix == ".npz" and not out.is_dir(), "Give --out a file name that ends in .npz.")
    require(
        not out.exists() or _holds_embeddings(out),
        f"{out} exists and holds something other than embeddings. Choose another --out.",
    )
    trainer = replace(chosen.trainer, precision=chosen.trainer.precision or "32-true")
    with command(chosen.devices, trainer) as hardware:
        data = datasets.get("data", cast(str, chosen.data))
        embedder = _Embedder(source.encoder(encoder), open_catalog(data), chosen)
        out.parent.mkdir(parents=True, exist_ok=True)
        launch(partial(_embed, embedder, hardware, out), hardware)
    return out


def _holds_embeddings(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with np.load(path) as arrays:
        return {"embeddings"} <= set(arrays) <= {"embeddings", "paths", "rows", "labels", "classes"}


class _Embedder(pl.LightningModule):
    def __init__(self, encoder: Encoder, catalog: Catalog, config: EmbedConfig) -> None:
        super().__init__()
        self.encoder, self.catalog, self.config = encoder, catalog, config

    def predict_dataloader(self) -> DataLoader[LabeledBatch]:
        rows, config = np.arange(len(self.catalog)), self.config
        return scoring_loader(
            self.catalog,
            rows,
            self.encoder.image_size,
            self.device.type,
            config.batch_size,
            config.trainer.workers,
        )

    def predict_step(self, batch: LabeledBatch) -> Features:
        return encode(self.encoder, batch).to("cpu")


def _embed(embedder: _Embedder, hardware: Hardware, out: Path) -> None:
    trainer, catalog = hardware.trainer(), embedder.catalog
    features, labels, rows = collect(cast(list[Features], trainer.predict(embedder)))
    if not trainer.is_global_zero:
        return
    images = catalog.images
    arrays: dict[str, Any] = {"embeddings": features.numpy()}
    paths = [images.path(row) for row in rows.tolist()]
    if any(paths):
        arrays["paths"] = np.array([path or "" for path in paths])
    skipped = len(images.items) - len(rows)
    if skipped and not all(paths):  # nothing else would tell which item a row belongs to
        arrays["rows"] = images.indices[rows.numpy()]
    if catalog.classes:
        arrays |= {"labels": labels.numpy(), "classes": np.array(catalog.classes)}
    with atomic_write(out) as file:
        np.savez(file, **arrays)
    terminal.say(
        f"Saved {len(features):,} embeddings of width {features.shape[1]} to {out}"
        + f"; skipped {skipped:,} unreadable image(s)" * bool(skipped)
    )
