"""Running a run's encoder over images, and handing on each batch as it comes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from crl_lightning.cluster import global_rank
from crl_lightning.commands.reading import reading_rules, refuse_idle_range
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import FromRunConfig
from crl_lightning.data.indexing.data_index import DataIndex, open_index
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.engine.launch import running_on
from crl_lightning.engine.trainer import rank_device
from crl_lightning.errors import require
from crl_lightning.evaluation.features import Features, collect, encode
from crl_lightning.networks import Encoder
from crl_lightning.reporting.data_facts import describe_sources
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.run import Run

Sink = Callable[[Features], None]


def output_file(out: str | None, suffix: str, is_ours: Callable[[Path], bool], what: str) -> Path:
    """Return `out`, if it is free or holds nothing but an earlier file of `what`."""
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
    """Choose the hardware for outputs that others will use: fp32, unless the user says."""
    require(config.data is not None, "There is no data. Give --data.")
    trainer = replace(config.trainer, precision=config.trainer.precision or "32-true")
    with running_on(config.devices, trainer) as hardware:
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


def skipped_note(data_index: DataIndex, written: int) -> str:
    """Return the end of a line that reports `written` rows, which says how many were skipped."""
    skipped = len(data_index.inputs.items) - written
    return f"; skipped {skipped:,} unusable {data_index.inputs.ledger.noun[:-1]}(s)" * bool(skipped)


def read_inputs[C: FromRunConfig](given: Given[C], config: C, run: Run | None) -> DataIndex:
    """Read the data that `run` or `--encoder` is to be applied to, and print how it was read."""
    rules = reading_rules(config, run.state.split if run else None)._replace(sign=False)
    data_index = open_index(given.source(config), rules=rules)
    refuse_idle_range(config, data_index)
    announce(describe_sources(data_index))
    return data_index


def encode_all(
    encoder: Encoder,
    data_index: DataIndex,
    config: FromRunConfig,
    hardware: Hardware,
    writing: Callable[[], AbstractContextManager[Sink]],
) -> None:
    """Run on each rank. `writing` is entered on rank 0, and its sink gets the rows in order."""
    device, precision, workers = rank_device(hardware, config.trainer.workers)
    rows = np.arange(len(data_index))
    loader = scoring_loader(data_index, rows, encoder.form, device.type, config.batch_size, workers)
    encoder.to(device)
    with _without_tf32(), nullcontext(lambda _: None) if global_rank() else writing() as sink:
        for batch in loader:
            with precision():
                features = encode(encoder, batch)
            sink(collect([features]))  # the ranks hold consecutive batches
