"""Helpers by which the callbacks read from a Trainer and log to it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger, WandbLogger

from crl_lightning.data import PretrainDataModule
from crl_lightning.data.modules.pretraining import attached_data
from crl_lightning.errors import UserError
from crl_lightning.evaluation.verdict import Verdict


def log_metrics(trainer: pl.Trainer, metrics: Mapping[str, float]) -> None:
    """Log one row at the number of steps taken, and show it to the other callbacks."""
    for name, value in metrics.items():
        trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=trainer.global_step)


def pretraining_data(trainer: pl.Trainer, callback: pl.Callback) -> PretrainDataModule:
    """Return the Trainer's DataModule, for a callback that cannot work with another loader."""
    if (data := attached_data(trainer)) is None:
        raise UserError(f"{type(callback).__name__} needs one of this package's DataModules.")
    return data


def optimizer_tensors(trainer: pl.Trainer) -> list[torch.Tensor]:
    """Return the tensors of the optimisers' state."""
    states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
    return [value for state in states for value in state.values() if torch.is_tensor(value)]


def log_verdict(loggers: Iterable[Logger], verdict: Verdict, previous: Verdict | None) -> None:
    """Show `verdict` in W&B, with an alert if it is bad and `previous` was not the same."""
    news = previous is None or (previous.state, previous.bad) != (verdict.state, verdict.bad)
    for run in (logger.experiment for logger in loggers if isinstance(logger, WandbLogger)):
        with suppress(Exception):  # W&B's service may have died, which its logger reports
            run.summary.update(verdict.words)
            if verdict.bad and news:
                title = f"{verdict.state.capitalize()} at step {verdict.step}"
                run.alert(title, verdict.sentence, level="ERROR")
