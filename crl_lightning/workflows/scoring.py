"""The final scores: each encoder is probed once, and the reported split is read once."""

from collections.abc import Mapping
from typing import NamedTuple

import pytorch_lightning as pl

from crl_lightning.data import Corpus, LabeledDataModule
from crl_lightning.data.record import Role
from crl_lightning.evaluation.neighbors import neighbor_scores
from crl_lightning.methods import LinearProbe
from crl_lightning.networks import Encoder
from crl_lightning.workflows.hardware import Hardware

FEW_SHOT_DRAWS = 100


class Probed(NamedTuple):
    """An encoder's scores, with its fitted probe and the Trainer that can save it."""

    scores: dict[str, float]
    probe: LinearProbe
    trainer: pl.Trainer


def probe_encoder(
    encoder: Encoder,
    data: LabeledDataModule,
    hardware: Hardware,
    penalty: float | None = None,
    seed: int = 0,
) -> Probed:
    """Linear, kNN and few-shot scores on the reported split. Every rank must call this."""
    probe = LinearProbe(encoder, len(data.classes), penalty)
    trainer = hardware.trainer(max_epochs=1)
    trainer.fit(probe, datamodule=data)
    scores = dict(trainer.test(probe, datamodule=data, verbose=False)[0])
    device = trainer.strategy.root_device
    train, test = probe.train_features.to(device), probe.test_features.to(device)
    scores |= neighbor_scores(train, test, FEW_SHOT_DRAWS, seed)
    del probe.train_features  # the largest thing in memory, and the next encoder needs the room
    return Probed(scores | {"probe/penalty": float(probe.fitted_penalty)}, probe, trainer)


def compare(
    trained: Mapping[str, float], untrained: Mapping[str, float], corpus: Corpus
) -> dict[str, float]:
    """Both encoders' scores under their metric names, and what they were measured on."""
    return {
        **trained,
        **{f"untrained/{name}": value for name, value in untrained.items()},
        "data/reported": len(corpus.rows(Role.REPORTED)),
        "data/reported_seen": corpus.reported_but_seen(),
    }


def describe_labels(corpus: Corpus) -> str:
    """The labelled split in a line."""
    if not corpus.has_labels:
        return "none"
    train, monitor, reported = (
        len(corpus.rows(*roles))
        for roles in ([Role.TRAIN], [Role.MONITOR, Role.VALIDATION], [Role.REPORTED])
    )
    return (
        f"{len(corpus.labeled.classes):,} classes; {train:,} to fit, {monitor:,} to monitor, "
        f"{reported:,} to report{'; used labels' if corpus.split.used_labels else ''}"
    )
