"""Ending a run that has stopped improving."""

import math
from typing import Any

import pytorch_lightning as pl

from crl_lightning import _compat
from crl_lightning.callbacks.monitor import Monitor
from crl_lightning.evaluation.verdict import PLATEAUED


class StopOnPlateau(pl.Callback):
    """Anneals the learning rate linearly to zero, and then stops. List it after its `monitor`.

    Args:
        monitor: The source of the verdicts.
        patience: How many evaluations in a row must say "plateaued".
        anneal: The length of the annealing, as a share of the steps taken until then.
    """

    def __init__(self, monitor: Monitor, patience: int = 3, anneal: float = 0.1) -> None:
        self.monitor, self.patience, self.anneal = monitor, patience, anneal
        self._state: dict[str, Any] = {"heard": -1, "streak": 0, "end": None}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._shorten(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        state, verdict, step = self._state, self.monitor.verdict, trainer.global_step
        if verdict is None or verdict.step == state["heard"] or state["end"] is not None:
            return
        state["heard"] = verdict.step
        state["streak"] = state["streak"] + 1 if verdict.state == PLATEAUED else 0
        end = step + math.ceil(self.anneal * step)
        if state["streak"] >= self.patience and end < trainer.estimated_stepping_batches:
            rates = [float(group["lr"]) for group in _groups(trainer)]
            state |= {"start": step, "end": end, "rates": rates}
            self._shorten(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        state = self._state
        if state["end"] is not None:
            share = (state["end"] - trainer.global_step) / (state["end"] - state["start"] + 1)
            for group, rate in zip(_groups(trainer), state["rates"], strict=True):
                group["lr"] = min(group["lr"], share * rate)

    def _shorten(self, trainer: pl.Trainer) -> None:
        # Unlike `should_stop`, this tells the other callbacks which step is the last.
        if self._state["end"] is not None:
            _compat.set_max_steps(trainer, self._state["end"])


def _groups(trainer: pl.Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
