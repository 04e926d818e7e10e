"""The loss and the rate of training."""

import math
import time
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from crl_lightning.callbacks.common import log_metrics, pretraining_data
from crl_lightning.distributed import gather_rows, mean_over_ranks
from crl_lightning.errors import Diverged


class TrainingLog(pl.Callback):
    """Logs the loss, the rates, the gradient's norm and the wait for data; stops on a bad loss.

    The loss is the mean over ranks and over the steps since the last row. It is summed on the
    device, so the host waits for it only once a row. The rate counts examples against wall time,
    monitoring and saving included. The norm is that of the row's own step, before clipping.
    """

    def __init__(self, every_n_steps: int = 10) -> None:
        self.every_n_steps = every_n_steps
        self.last_loss: float | None = None
        self._images, self._seconds = 0, 0.0
        self._losses: list[Tensor] = []
        self._norm: Tensor | None = None
        self._since = self._rate = self._waited = 0.0
        self._batches = 0  # since `_since`, which a resume starts afresh

    def state_dict(self) -> dict[str, Any]:
        state = {"loss": self.last_loss, "images": self._images, "seconds": self._seconds}
        return state | {"pending": self._pending().cpu()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_loss, self._losses = state_dict["loss"], list(state_dict.get("pending", ()))
        self._images, self._seconds = state_dict["images"], state_dict["seconds"]

    def summary(self) -> dict[str, float]:
        """The last row's loss and the whole run's rate; empty if nothing was trained."""
        if self.last_loss is None:
            return {}
        return {"train/loss": self.last_loss, "train/images_per_s": self._images / self._seconds}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._losses = [loss.to(pl_module.device) for loss in self._losses]
        self._since, self._batches = time.perf_counter(), 0
        self._waited = pretraining_data(trainer, self).waiting.seconds

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        self._rate = optimizer.param_groups[0]["lr"]
        if self._has_row(trainer, trainer.global_step + 1):
            gradients = [p.grad for p in pl_module.parameters() if p.grad is not None]
            self._norm = torch.nn.utils.get_total_norm(gradients)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any
    ) -> None:
        self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)
        self._batches += 1
        if self._norm is None:
            return
        loss = float(self._pending().mean())
        if not math.isfinite(loss):
            raise Diverged("the loss is", trainer.global_step)
        row = {"train/loss": loss, "train/lr": self._rate} | self._speed(trainer)
        row |= getattr(pl_module, "training_metrics", dict)()
        if math.isfinite(norm := float(self._norm)):  # fp16 skips a step that overflows
            row["train/grad_norm"] = norm
        self.last_loss, self._losses, self._norm = loss, [], None
        log_metrics(trainer, row)

    def _has_row(self, trainer: pl.Trainer, step: int) -> bool:
        return step % self.every_n_steps == 0 or step in (1, trainer.estimated_stepping_batches)

    def _pending(self) -> Tensor:
        """Each step's loss since the last row. Every rank must call this."""
        return mean_over_ranks(torch.stack(self._losses)) if self._losses else torch.zeros(0)

    def _speed(self, trainer: pl.Trainer) -> dict[str, float]:
        data, now = pretraining_data(trainer, self), time.perf_counter()
        images, seconds = self._batches * data.batch_size, now - self._since
        share = (data.waiting.seconds - self._waited) / seconds
        self._images, self._seconds = self._images + images, self._seconds + seconds
        self._since, self._batches, self._waited = now, 0, data.waiting.seconds
        waits = gather_rows(torch.tensor([share], device=trainer.strategy.root_device)).tolist()
        row = {"train/images_per_s": images / seconds, "train/data_wait": max(waits)}
        return row | {f"data_wait/rank{n}": wait for n, wait in enumerate(waits) if len(waits) > 1}
