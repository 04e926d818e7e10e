"""Callbacks. They work under any Trainer, and know a method only as a `Representation`."""

from crl_lightning.callbacks.checkpoint import AtomicCheckpointIO, LastCheckpoint
from crl_lightning.callbacks.monitor import Monitor
from crl_lightning.callbacks.plateau import StopOnPlateau
from crl_lightning.callbacks.progress import Progress
from crl_lightning.callbacks.training_log import TrainingLog

__all__ = [
    "AtomicCheckpointIO",
    "LastCheckpoint",
    "Monitor",
    "Progress",
    "StopOnPlateau",
    "TrainingLog",
]
