"""Callbacks that work under any Trainer, and know a module only through a protocol."""

from crl_lightning.callbacks.checkpoint import AtomicCheckpointIO, LastCheckpoint
from crl_lightning.callbacks.classifier_monitor import ClassifierMonitor
from crl_lightning.callbacks.gradient_cache import GradientCache
from crl_lightning.callbacks.monitor import Monitor
from crl_lightning.callbacks.plateau import StopOnPlateau
from crl_lightning.callbacks.preemption import SaveOnSignal
from crl_lightning.callbacks.progress import Progress
from crl_lightning.callbacks.seeding import SeedEachStep
from crl_lightning.callbacks.training_log import TrainingLog

__all__ = [
    "AtomicCheckpointIO",
    "ClassifierMonitor",
    "GradientCache",
    "LastCheckpoint",
    "Monitor",
    "Progress",
    "SaveOnSignal",
    "SeedEachStep",
    "StopOnPlateau",
    "TrainingLog",
]
