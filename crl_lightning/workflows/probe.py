"""`crl probe`."""

import os
from functools import partial
from typing import Any

from torch import nn

from crl_lightning.callbacks import LastCheckpoint
from crl_lightning.data import LabeledDataModule, load_corpus
from crl_lightning.workflows.config import ProbeConfig
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.launch import launch
from crl_lightning.workflows.output import Output, announce, choose_folder, claim, conclude
from crl_lightning.workflows.run import CHECKPOINT, Encoders, Run
from crl_lightning.workflows.scoring import compare, describe_labels, probe_encoder
from crl_lightning.workflows.settings import from_run


def probe(
    run: str | os.PathLike[str] | None = None,
    *,
    config: ProbeConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | None = None,
    **settings: Any,
) -> Run:
    """Fit a linear probe on a run's frozen encoder, and score it beside the untrained one.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `ProbeConfig`.
        encoder: The module, if the run's cannot be rebuilt from its class path.
        settings: Fields of `ProbeConfig` that override `config`.
    """
    chosen, source = from_run(ProbeConfig, run, config, settings)
    hardware = Hardware.choose(chosen.devices, chosen.trainer)
    encoders = source.encoders(encoder)
    earlier = source.checkpoint["config"]
    labeled = earlier.get("labeled") or earlier["data"] if chosen.data is None else chosen.data
    corpus = load_corpus(labeled, labeled, split_seed=chosen.split_seed, inherited=source.split)
    chosen.data, chosen.out = corpus.labeled.name, choose_folder(chosen.out, "probe")
    data = LabeledDataModule(
        corpus,
        image_size=encoders.trained.image_size,
        batch_size=chosen.batch_size,
        workers=chosen.trainer.workers,
    )
    # A run that has trained on since the last probe is another input.
    origin = f"/{source.checkpoint['run_id']}/{source.checkpoint['global_step']}"
    stored = {"encoder": source.checkpoint["encoder"], "pretraining": source.pretraining}
    with claim("probe", chosen, corpus, fingerprint=origin, **stored) as output:
        already = output.finished
        if not already:
            announce({"run": chosen.run, "labels": describe_labels(corpus), "hardware": hardware})
            launch(partial(_probe, chosen, hardware, encoders, data, output), hardware)
        return conclude(output, already)


def _probe(
    config: ProbeConfig,
    hardware: Hardware,
    encoders: Encoders,
    data: LabeledDataModule,
    output: Output,
) -> None:
    with output.loggers() as loggers:
        trained, untrained = (
            probe_encoder(encoder, data, hardware, config.penalty, config.seed)
            for encoder in encoders
        )
        checkpoint = LastCheckpoint(output.folder / CHECKPOINT, output.stored)
        trained.trainer.callbacks.append(checkpoint)  # type: ignore[attr-defined]
        checkpoint.save(trained.trainer)
        output.finish(loggers, 0, compare(trained.scores, untrained.scores, data.corpus), {})
