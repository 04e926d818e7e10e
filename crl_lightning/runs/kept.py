"""Putting the weights that a finished training keeps into its checkpoint."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from crl_lightning.callbacks import AtomicCheckpointIO
from crl_lightning.callbacks.history import History
from crl_lightning.networks.spec import Weights

KEPT = "kept"


def kept_share(checkpoint: dict[str, Any]) -> float:
    """Return how far the checkpoint's encoder lies from the start towards the end of training."""
    return float(checkpoint[KEPT]["share"]) if KEPT in checkpoint else 1.0


def save_kept(path: Path, share: float, kept: Weights, end: Weights) -> None:
    """Replace the encoder's tensors in the last checkpoint with the `kept` ones, atomically.

    The file also holds their values at the `end` of training, from which a resume goes on.
    """
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if kept_share(checkpoint) == share:
        return
    History(path).keep(checkpoint["global_step"])  # for those who want the end after all
    checkpoint["state_dict"].update({f"encoder.{name}": value for name, value in kept.items()})
    checkpoint[KEPT] = {"share": share, "end": dict(end)}
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)


class ResumeFromEnd(pl.Callback):
    """Undoes `save_kept` in a run that was stopped after it, so that the same choice follows."""

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if KEPT in checkpoint:
            encoder = pl_module.get_submodule("encoder")
            encoder.load_state_dict(checkpoint[KEPT]["end"], strict=False)
