"""A progress bar on a terminal, and an occasional line in a log file."""

import time
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
from rich import progress

from crl_lightning.callbacks.evaluating import EvaluationCallback
from crl_lightning.console import Console

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/images_per_s": "{:,.0f} examples/s",
    "monitor/knn/top1": "kNN {:.1%}",
    "monitor/finetune/top1": "accuracy {:.1%}",
}
_SECONDS_PER_LINE = 30


class Progress(pl.Callback):
    """Shows the whole run's steps, the latest loss, speed and kNN score, and the time left.

    With a `monitor`, it also prints the verdicts between the first step and the last.
    """

    def __init__(self, monitor: EvaluationCallback | None = None) -> None:
        self.monitor = monitor

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        console = Console(stderr=True, quiet=not trainer.is_global_zero)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}"),
            console=console,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._first_step, self._started = trainer.global_step, time.monotonic()
        self._verdict_shown = trainer.global_step
        self._next_line = self._started + _SECONDS_PER_LINE
        self._task = self._bar.add_task("", total=trainer.estimated_stepping_batches)
        self._bar.start()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        step, total, now = trainer.global_step, trainer.estimated_stepping_batches, time.monotonic()
        left = (now - self._started) * (total - step) / max(1, step - self._first_step)
        metrics = trainer.callback_metrics
        parts = [
            form.format(float(metrics[name])) for name, form in _SHOWN.items() if name in metrics
        ]
        text = "  ".join([f"step {step}/{total}", *parts, f"{timedelta(seconds=round(left))} left"])
        self._bar.update(self._task, completed=step, description=text)
        verdict = self.monitor and self.monitor.verdict
        if verdict and self._verdict_shown < verdict.step < total:
            self._verdict_shown = verdict.step
            self._bar.console.out(f"step {verdict.step}  {verdict.sentence}", highlight=False)
        if self._bar.disable and (now >= self._next_line or step == total):
            self._bar.console.out(text, highlight=False)
            self._next_line = now + _SECONDS_PER_LINE

    def on_train_end(self, *_: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
