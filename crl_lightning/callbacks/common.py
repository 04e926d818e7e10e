"""What the callbacks read from a Trainer and write to it."""

from collections.abc import Mapping

import pytorch_lightning as pl
import torch

from crl_lightning.data import PretrainDataModule
from crl_lightning.errors import UserError


def log_metrics(trainer: pl.Trainer, metrics: Mapping[str, float]) -> None:
    """Log one row at the number of steps taken, and show it to the other callbacks."""
    for name, value in metrics.items():
        trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=trainer.global_step)


def pretraining_data(trainer: pl.Trainer, callback: pl.Callback) -> PretrainDataModule:
    """The DataModule being fitted."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, PretrainDataModule):
        raise UserError(
            f"{type(callback).__name__} needs an UnlabeledDataModule or a LatentClassDataModule."
        )
    return data


def diverged(what: str, step: int) -> UserError:
    """The error for numbers that are no longer finite."""
    return UserError(
        f"Training diverged: {what} not finite by step {step}. "
        "Lower --optimizer.lr or raise --method.temperature, and use a new --out."
    )
