"""Saving when the job is told to stop."""

from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl

from crl_lightning import signals
from crl_lightning.callbacks.checkpoint import LastCheckpoint
from crl_lightning.distributed import SharedFlag, max_over_ranks


class SaveOnSignal(pl.Callback):
    """After a signal to any rank, every rank saves at the same step and raises `SystemExit`.

    The status is 128 plus the signal. Lightning's own handler exits 0, and deadlocks if the ranks
    receive the signal a step apart. List this after its `checkpoint`.
    """

    def __init__(self, checkpoint: LastCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._listening, self._seen = ExitStack(), 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._seen, self._signal = trainer.global_step, SharedFlag()
        self._listening.enter_context(signals.stopping(deferred=True))

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step != self._seen:
            self._seen = trainer.global_step
            self._stop(trainer, self._signal.poll(signals.received(), trainer.strategy.root_device))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop(trainer, max_over_ranks(signals.received(), trainer.strategy.root_device))
        self._listening.close()

    def on_exception(self, *_: Any) -> None:
        self._listening.close()

    def _stop(self, trainer: pl.Trainer, number: int) -> None:
        if number:
            self.checkpoint.save(trainer)
            raise signals.Stopped(number, trainer.global_step)
