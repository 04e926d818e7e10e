"""Keeping the latest state on disk, whole."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from crl_lightning.errors import Diverged
from crl_lightning.files import atomic_write

_TRAINING_PER_SAVE = 100


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer stages files elsewhere and copies them, and can hide a failure."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)


class LastCheckpoint(pl.Callback):
    """Saves to `path` after an epoch and at the end, whatever any metric does.

    Where epochs are so short that saving would take over 1% of the time, some are skipped.
    Weights that are not finite never replace the file. `extra` is added to each checkpoint.
    """

    def __init__(
        self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None
    ) -> None:
        self.path, self.extra = Path(path), extra or {}
        self._due = 0.0
        self._saved_at = -1

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self.extra)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.strategy.broadcast(time.monotonic() >= self._due):
            self.save(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: pl.Trainer) -> None:
        """Save now, unless this step is saved already. Every rank must call this."""
        if trainer.global_step == self._saved_at:
            return
        started = time.monotonic()
        state = trainer.lightning_module.state_dict().values()
        finite = all(value.isfinite().all() for value in state if isinstance(value, torch.Tensor))
        if not trainer.strategy.reduce_boolean_decision(finite):
            raise Diverged("the weights are", trainer.global_step)
        trainer.save_checkpoint(self.path, weights_only=False)
        self._saved_at, now = trainer.global_step, time.monotonic()
        self._due = now + _TRAINING_PER_SAVE * (now - started)
