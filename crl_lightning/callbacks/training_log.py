"""The rows of the training log: loss, learning rate, speed, and what the module logs."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from crl_lightning import _compat
from crl_lightning.callbacks.common import log_metrics
from crl_lightning.data.modules.pretraining import attached_data, global_batch_size
from crl_lightning.distributed import gather_rows, mean_over_ranks
from crl_lightning.errors import Diverged


class TrainingLog(pl.Callback):
    """Logs the loss, learning rate, gradient norm and speed, and stops if the loss is not finite.

    The loss is the mean over processes and over the steps since the last row. It is summed on the
    device, so the host waits for it only once a row. The speed counts examples against wall time,
    monitoring and saving included. The norm is that of the row's own step, before clipping.

    It also writes what `self.log` is given, at the number of steps taken. A row has each step
    value's latest since the row before, and an epoch's values get a row of their own.
    """

    logs_loss = True  # tells this package's modules not to log it too

    def __init__(self, every_n_steps: int = 10) -> None:
        self.every_n_steps = every_n_steps
        self.last_loss: float | None = None
        self._images, self._seconds = 0, 0.0
        self._losses: list[Tensor] = []
        self._values: dict[str, Tensor] = {}  # from `self.log`, since the last row
        self._late: dict[str, Tensor] = {}  # the same, from callbacks after this one
        self._row: dict[str, float] = {}  # the current step's, if it has one
        self._norm: Tensor | None = None
        self._since = self._learning_rate = self._waited = 0.0
        self._batches = 0  # since `_since`, which a resume starts afresh
        self._logging = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        state = {"loss": self.last_loss, "images": self._images, "seconds": self._seconds}
        return state | {"pending": self._pending().cpu(), "values": dict(self._values)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_loss, self._losses = state_dict["loss"], list(state_dict.get("pending", ()))
        self._images, self._seconds = state_dict["images"], state_dict["seconds"]
        self._values = dict(state_dict.get("values", {}))

    def summary(self) -> dict[str, float]:
        """Return the last row's loss and the whole run's speed, or nothing before any training."""
        if self.last_loss is None:
            return {}
        return {"train/loss": self.last_loss, "train/images_per_s": self._images / self._seconds}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._losses = [loss.to(pl_module.device) for loss in self._losses]
        self._since, self._batches = time.perf_counter(), 0
        self._waited = data.waiting.seconds if (data := attached_data(trainer)) else 0.0
        writers = partial(self._after_batch, trainer), partial(_log_tensors, trainer)
        self._logging.enter_context(_compat.taking_over_logging(trainer, *writers))

    def on_train_end(self, *_: Any) -> None:
        self._logging.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if self._row and isinstance(exception, SystemExit):  # a saved step is not taken again
            self._after_batch(trainer)
        self._logging.close()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        self._learning_rate = optimizer.param_groups[0]["lr"]
        if self._has_row(trainer, trainer.global_step + 1):
            gradients = [p.grad for p in pl_module.parameters() if p.grad is not None]
            self._norm = torch.nn.utils.get_total_norm(gradients)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any
    ) -> None:
        if outputs:  # a step that returns None is skipped
            self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)
        self._batches += 1
        self._values |= _compat.step_values(trainer)
        if self._norm is None or not self._losses:
            return
        loss = float(self._pending().mean())
        if not math.isfinite(loss):
            raise Diverged("the loss is", trainer.global_step)
        row = {"train/loss": loss, "train/lr": self._learning_rate} | self._speed(trainer)
        row |= getattr(pl_module, "training_metrics", dict)()
        if math.isfinite(norm := float(self._norm)):  # fp16 skips a step that overflows
            row["train/grad_norm"] = norm
        row |= {name: float(value) for name, value in self._values.items() if name not in row}
        self.last_loss, self._losses, self._values = loss, [], {}
        self._norm, self._row = None, row
        log_metrics(trainer, row)

    def _after_batch(self, trainer: pl.Trainer) -> None:
        """Give a second row to the values of callbacks that come after this one."""
        values = _compat.step_values(trainer, forget=True)
        self._late |= {k: v for k, v in values.items() if k not in self._values | self._row}
        if self._row and self._late:
            _log_tensors(trainer, self._late)
            self._late = {}
        self._row = {}

    def _has_row(self, trainer: pl.Trainer, step: int) -> bool:
        return step % self.every_n_steps == 0 or step in (1, trainer.estimated_stepping_batches)

    def _pending(self) -> Tensor:
        """Each step's loss since the last row. Every rank must call this."""
        return mean_over_ranks(torch.stack(self._losses)) if self._losses else torch.zeros(0)

    def _speed(self, trainer: pl.Trainer) -> dict[str, float]:
        data, now = attached_data(trainer), time.perf_counter()
        images, seconds = self._batches * (global_batch_size(trainer) or 0), now - self._since
        self._images, self._seconds = self._images + images, self._seconds + seconds
        self._since, self._batches = now, 0
        row = {"train/images_per_s": images / seconds} if images else {}
        if data is None:
            return row
        share, self._waited = (data.waiting.seconds - self._waited) / seconds, data.waiting.seconds
        waits = gather_rows(torch.tensor([share], device=trainer.strategy.root_device)).tolist()
        row["train/data_wait"] = max(waits)
        return row | {f"data_wait/rank{n}": wait for n, wait in enumerate(waits) if len(waits) > 1}


def _log_tensors(trainer: pl.Trainer, values: Mapping[str, Tensor]) -> None:
    log_metrics(trainer, {name: float(value) for name, value in values.items()})
