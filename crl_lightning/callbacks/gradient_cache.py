"""Training on a batch whose activations do not fit in memory."""

import logging
import math
from collections.abc import Callable
from typing import Any, cast

import pytorch_lightning as pl
import torch

from crl_lightning.callbacks.common import optimizer_tensors
from crl_lightning.data.modules.pretraining import attached_data
from crl_lightning.data.processes.parallel import host_memory, local_ranks
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import require
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import batch_norms

log = logging.getLogger(__name__)

SMALLEST_CHUNK = 4  # so that every chunk has two images for BatchNorm
_FEW_FOR_BATCHNORM = 16
_USABLE = {"cuda": 0.85, "cpu": 0.7}  # the rest is for workspaces, fragments and, on a CPU, data
_COPIES_OF_WEIGHTS = 6  # two moments, DDP's bucket, and a chunk's gradient beside two sums
_VIEW_TEMPORARIES = 8
_VIEWS_SHARE = 0.25


class GradientCache(pl.Callback):
    """Encodes each rank's views in chunks where they do not fit at once. The loss sees them all.

    Args:
        chunk_size: The most views in a chunk; by default a resumed run's own, or else what fits.
            With your own loader, it must be given.
        listener: Called with the chunk size and a process's views per step, if it uses chunks.
    """

    def __init__(
        self, chunk_size: int | None = None, listener: Callable[[int, int], None] | None = None
    ) -> None:
        self.chunk_size, self.listener = chunk_size, listener
        self._at_once = 0  # the views that the encoder sees at once

    def state_dict(self) -> dict[str, Any]:
        return {"chunk_size": self.chunk_size, "at_once": self._at_once}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.chunk_size = self.chunk_size or state_dict["chunk_size"]
        self._at_once = state_dict["at_once"]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data, encoder = attached_data(trainer), cast(Encoder, pl_module.encoder)
        if data is None:
            require(self.chunk_size, "With your own loader, give GradientCache a chunk_size.")
            encoder.chunk_size = self.chunk_size
            return
        views, view_bytes = data.views_per_step // trainer.world_size, data.view_loader.view_bytes
        room = min(gather_objects(_room(trainer)))  # every rank must make as many passes
        on_host = views * view_bytes > _VIEWS_SHARE * room and pl_module.device.type == "cuda"
        size, before = min(self.chunk_size or views, views), self._at_once
        # Memory that is short for a moment must not change how a resumed run trains.
        if self.chunk_size is None and views > before:
            with trainer.precision_plugin.forward_context():
                activations = encoder.activation_bytes(
                    data.views.size if data.passes_per_step == 1 else None
                )
            each = max(activations, _VIEW_TEMPORARIES * view_bytes) + view_bytes
            if views * each > room:
                fitting = max(SMALLEST_CHUNK, (room - views * view_bytes * (not on_host)) // each)
                fitting /= data.passes_per_step
                size = max(SMALLEST_CHUNK, math.ceil(views / math.ceil(views / fitting)))
        self._at_once = size
        if size < views:
            self.chunk_size = encoder.chunk_size = size
            data.views_at_once, data.views_on_host = size, on_host
            if self.listener is not None:
                self.listener(size, views)
            if trainer.is_global_zero and any(layer.training for layer in batch_norms(encoder)):
                if before not in (0, size):
                    log.warning("BatchNorm now sees %d views at once; it saw %d.", size, before)
                elif size < _FEW_FOR_BATCHNORM:
                    log.warning(
                        "BatchNorm sees only %d views at once, which can cost accuracy.", size
                    )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            cast(Encoder, pl_module.encoder).chunk_size = None
            if (data := attached_data(trainer)) is not None:
                data.views_at_once = None


def _room(trainer: pl.Trainer) -> float:
    """Return the bytes that one process can spend on views and activations."""
    device = trainer.strategy.root_device
    weights = sum(p.nbytes for p in trainer.lightning_module.parameters() if p.requires_grad)
    if device.type != "cuda":
        return _USABLE["cpu"] * host_memory() / local_ranks() - _COPIES_OF_WEIGHTS * weights
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    available = min(free + torch.cuda.memory_reserved(device), allowed)
    # A resumed run has its moments already, and must come to the same answer.
    moments = sum(tensor.nbytes for tensor in optimizer_tensors(trainer))
    taken = torch.cuda.memory_allocated(device) - moments + _COPIES_OF_WEIGHTS * weights
    return _USABLE["cuda"] * (available - taken)
