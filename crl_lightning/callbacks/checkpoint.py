"""Saving the latest checkpoint atomically, and keeping a few earlier ones beside it."""

import copy
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.plugins.io import TorchCheckpointIO

from crl_lightning.callbacks.common import optimizer_tensors
from crl_lightning.callbacks.evaluating import EvaluationCallback
from crl_lightning.callbacks.history import History
from crl_lightning.distributed import SharedFlag, max_over_ranks
from crl_lightning.errors import Diverged
from crl_lightning.files import atomic_write

_TRAINING_PER_SAVE = 250
_USUAL_SECONDS = 300


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its target and then renames it, with every tensor on the CPU.

    Lightning's own writer stages the file elsewhere and copies it, and can hide a failure.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(path)) as file:
            try:
                torch.save(_on_host(checkpoint), file)
            except RuntimeError as error:  # torch's failure to close the archive hides the cause
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None


def _on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that loads on any machine. Weights that are tied are still stored once."""
    replaced: dict[int, Any] = {}
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in copies:
            copies[key] = tensor.cpu()
        replaced[id(tensor)] = copies[key]

    apply_to_collection(checkpoint, torch.Tensor, note)
    return copy.deepcopy(checkpoint, replaced)  # which keeps a state dict's metadata


class LastCheckpoint(pl.Callback):
    """Saves to `path` after the first step, at intervals and at the end, whatever the metrics.

    Numbers that are not finite never replace the file. List it after the callbacks whose state it
    should hold.

    Args:
        path: The file.
        extra: Entries to add to each checkpoint.
        every_seconds: The time between saves. By default it saves after each epoch and every five
            minutes, but no more often than keeps saving well under 1% of the time.
        milestones: If given, `checkpoints/` beside the file keeps this many evenly spaced
            checkpoints, the one before the latest, and the last that `monitor` found healthy.
        monitor: The source of the verdicts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        extra: Mapping[str, Any] | None = None,
        every_seconds: float | None = None,
        milestones: int | None = None,
        monitor: EvaluationCallback | None = None,
    ) -> None:
        self.path, self.extra, self.every_seconds = Path(path), extra or {}, every_seconds
        self.history, self.milestones, self.monitor = History(self.path), milestones, monitor
        self.seconds = 0.0  # spent on saving
        self._saved_at: int | None = None
        self._seen, self._due = 0, SharedFlag()
        self._after_epoch = self._by_time = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self.extra)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._seen, self._after_epoch, self._by_time = trainer.global_step, 0.0, 0.0
        resumed = trainer.ckpt_path and Path(trainer.ckpt_path) == self.path
        self._saved_at = trainer.global_step if resumed else None

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self._seen:  # gradients that are being accumulated are not saved
            return
        self._seen = trainer.global_step
        due = self._after_epoch if trainer.is_last_batch else self._by_time
        if self._due.poll(time.monotonic() >= due, trainer.strategy.root_device):
            self.save(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: pl.Trainer) -> None:
        """Save now, unless this step is saved already. Every rank must call this."""
        if trainer.global_step == self._saved_at:
            return
        started, self._due = time.monotonic(), SharedFlag()  # late answers no longer apply
        _check_finite(trainer)
        keeping = trainer.is_global_zero and self.milestones is not None
        for logger in trainer.loggers:
            logger.save()  # no checkpoint may be ahead of the log
        if keeping and self._saved_at is not None:
            self.history.keep(self._saved_at)
        trainer.save_checkpoint(self.path, weights_only=False)
        if keeping:
            self.history.thin(trainer.global_step, self.milestones or 0, self._healthy_step)
        self._saved_at, now = trainer.global_step, time.monotonic()
        self.seconds += now - started
        affordable = _TRAINING_PER_SAVE * (now - started)
        if self.every_seconds is None:
            self._after_epoch, self._by_time = (
                now + affordable,
                now + max(affordable, _USUAL_SECONDS),
            )
        else:
            self._after_epoch = self._by_time = now + self.every_seconds

    @property
    def _healthy_step(self) -> int | None:
        return self.monitor.healthy_step if self.monitor else None

    def last_healthy(self) -> Path | None:
        """Return the newest checkpoint that was saved no later than the last good verdict."""
        files = self.history.files() | ({self._saved_at: self.path} if self._saved_at else {})
        steps = [step for step in files if step <= (self._healthy_step or 0)]
        return files[max(steps)] if steps else None


def _check_finite(trainer: pl.Trainer) -> None:
    device = trainer.strategy.root_device
    weights = filter(torch.is_tensor, trainer.lightning_module.state_dict().values())
    parts = {
        "the weights are": list(weights),
        "the optimiser's state is": optimizer_tensors(trainer),
    }
    for what, tensors in parts.items():
        finite = [tensor.isfinite().all().to(device) for tensor in tensors]
        if max_over_ranks(bool(finite) and not torch.stack(finite).all(), device):
            raise Diverged(what, trainer.global_step)
