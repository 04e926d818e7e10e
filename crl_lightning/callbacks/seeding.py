"""The model's own randomness, such as dropout, as a function of the position in the run."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import pytorch_lightning as pl

from crl_lightning import _compat
from crl_lightning.randomness import keeping_random_state, seed_host, seed_torch


class SeedEachStep(pl.Callback):
    """Seeds torch, NumPy and Python from `seed`, the rank and the batch, so a resume is exact.

    It restores the generators' earlier states after training.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed, self._restoring = seed, ExitStack()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._restoring.enter_context(keeping_random_state(pl_module.device))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        position = [self.seed, trainer.global_rank, _compat.batches_begun(trainer) - 1]
        seeds = np.random.SeedSequence(position).generate_state(4).tolist()
        seed_host(*seeds[:3])
        if pl_module.device.type != "cpu":
            seed_torch(seeds[3], pl_module.device)

    def on_train_end(self, *_: Any) -> None:
        self._restoring.close()

    def on_exception(self, *_: Any) -> None:
        self._restoring.close()
