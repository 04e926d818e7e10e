"""Running a run's encoder over images, and handing on each batch as it comes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from crl_lightning.data.catalog import Catalog
from crl_lightning.data.labeled import LabeledBatch, scoring_loader
from crl_lightning.errors import require
from crl_lightning.evaluation.features import Features, collect, encode
from crl_lightning.networks import Encoder
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.config import FromRunConfig
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.launch import command

Sink = Callable[[Features], None]


def output_file(out: str | None, suffix: str, is_ours: Callable[[Path], bool], what: str) -> Path:
    """`out`, if it is free or holds nothing but an earlier file of `what`."""
    path = Path(out or "").expanduser()
    require(
        path.suffix == suffix and not path.is_dir(),
        f"Give --out a file name that ends in {suffix}.",
    )
    require(
        not path.exists() or is_ours(path),
        f"{path} exists and holds something other than {what}. Choose another --out.",
    )
    return path


@contextmanager
def in_full_precision(config: FromRunConfig) -> Iterator[Hardware]:
    """The frame of a command whose numbers others will use, so fp32 unless the user says."""
    require(config.data is not None, "There is no data. Give --data.")
    trainer = replace(config.trainer, precision=config.trainer.precision or "32-true")
    with command(config.devices, trainer) as hardware:
        yield hardware


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Compute float32 in full. By default, recent GPUs round a convolution's inputs to ten bits."""
    backends = torch.backends
    products, backends.cuda.matmul.fp32_precision = backends.cuda.matmul.fp32_precision, "ieee"
    try:
        with backends.cudnn.flags(backends.cudnn.enabled, allow_tf32=False):
            yield
    finally:
        backends.cuda.matmul.fp32_precision = products


def skipped_note(catalog: Catalog, written: int) -> str:
    """The end of a line that reports `written` rows."""
    skipped = len(catalog.inputs.items) - written
    return f"; skipped {skipped:,} unusable {catalog.inputs.ledger.noun[:-1]}(s)" * bool(skipped)


@dataclass
class Inference:
    """What each rank does. `writer` is entered on rank 0, and its sink gets the rows in order."""

    encoder: Encoder
    catalog: Catalog
    config: FromRunConfig
    hardware: Hardware
    writer: Callable[[], AbstractContextManager[Sink]]

    def __call__(self) -> None:
        with (
            _without_tf32(),
            nullcontext(lambda _: None) if global_rank() else self.writer() as sink,
        ):
            self.hardware.trainer().predict(_Streamer(self, sink), return_predictions=False)


class _Streamer(pl.LightningModule):
    def __init__(self, job: Inference, sink: Any) -> None:
        super().__init__()
        self.encoder, self.job, self.sink = job.encoder, job, sink

    def predict_dataloader(self) -> DataLoader[LabeledBatch]:
        catalog, config = self.job.catalog, self.job.config
        return scoring_loader(
            catalog,
            np.arange(len(catalog)),
            self.encoder.form,
            self.device.type,
            config.batch_size,
            config.trainer.workers,
        )

    def predict_step(self, batch: LabeledBatch) -> int:
        self.sink(collect([encode(self.encoder, batch)]))  # the ranks hold consecutive batches
        return len(batch.rows)  # Lightning warns of a step that returns nothing
