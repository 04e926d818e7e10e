"""Measuring how long each part of training takes."""

import time
from typing import Any

import pytorch_lightning as pl

from crl_lightning.callbacks.checkpoint import LastCheckpoint
from crl_lightning.callbacks.common import pretraining_data
from crl_lightning.callbacks.evaluating import EvaluationCallback


class TimeSpent(pl.Callback):
    """Splits this rank's seconds into parts, over all the starts of a run. List it first.

    `start` is the time from `began`, by `time.time`, until training. `first_step` holds any
    compiling. `model` is what the other parts leave: passes, the optimiser and communication.
    """

    def __init__(
        self, began: float, monitor: EvaluationCallback, checkpoint: LastCheckpoint
    ) -> None:
        self.began, self.monitor, self.checkpoint = began, monitor, checkpoint
        self._spent: dict[str, float] = {}
        self._latest: dict[str, float] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.seconds()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._spent = dict(state_dict)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._data, self._stepped = pretraining_data(trainer, self), False
        self._spent["start"] = self._spent.get("start", 0) + time.time() - self.began
        self._latest = self._readings()

    def on_train_batch_end(self, *_: Any) -> None:
        if not self._stepped:
            self._stepped = True
            self._add(dict.fromkeys(("input", "views", "model"), "first_step"))

    def seconds(self) -> dict[str, float]:
        """Return the seconds spent on each part so far."""
        self._add({})
        return dict(self._spent)

    def _add(self, renamed: dict[str, str]) -> None:
        if (before := self._latest) is not None:
            self._latest = self._readings()
            for part, reading in self._latest.items():
                name = renamed.get(part, part)
                self._spent[name] = self._spent.get(name, 0) + max(0, reading - before[part])

    def _readings(self) -> dict[str, float]:
        parts = {
            "input": self._data.waiting.seconds,
            "views": self._data.making_views.seconds,
            "monitoring": self.monitor.checking.seconds,
            "saving": self.checkpoint.seconds,
        }
        return parts | {"model": time.perf_counter() - sum(parts.values())}
