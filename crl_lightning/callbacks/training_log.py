"""The loss and the rate of training."""

import math
import time
from typing import Any

import pytorch_lightning as pl
import torch

from crl_lightning.callbacks.common import log_metrics, pretraining_data
from crl_lightning.distributed import mean_over_ranks
from crl_lightning.errors import Diverged


class TrainingLog(pl.Callback):
    """Logs `train/loss`, `train/lr` and `train/images_per_s`, and stops on a non-finite loss.

    The loss is the mean over ranks and over the steps since the last row. It is summed on the
    device, so the host waits for it only once a row. The rate counts examples against wall time,
    monitoring and saving included.
    """

    def __init__(self, every_n_steps: int = 10) -> None:
        self.every_n_steps = every_n_steps
        self.last_loss: float | None = None
        self._images, self._seconds = 0, 0.0
        self._losses: list[torch.Tensor] = []
        self._since = self._rate = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.last_loss, "images": self._images, "seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_loss = state_dict["loss"]
        self._images, self._seconds = state_dict["images"], state_dict["seconds"]

    def summary(self) -> dict[str, float]:
        """The last row's loss and the whole run's rate; empty if nothing was trained."""
        if self.last_loss is None:
            return {}
        return {"train/loss": self.last_loss, "train/images_per_s": self._images / self._seconds}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._since = time.perf_counter()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        self._rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any
    ) -> None:
        self._losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        step = trainer.global_step
        if step % self.every_n_steps and step not in (1, trainer.estimated_stepping_batches):
            return
        loss = float(mean_over_ranks(torch.stack(self._losses).mean()))
        if not math.isfinite(loss):
            raise Diverged("the loss is", step)
        now = time.perf_counter()
        images = len(self._losses) * pretraining_data(trainer, self).batch_size
        seconds = now - self._since
        self._images, self._seconds = self._images + images, self._seconds + seconds
        self.last_loss, self._losses, self._since = loss, [], now
        row = {"train/loss": loss, "train/lr": self._rate, "train/images_per_s": images / seconds}
        log_metrics(trainer, row)
