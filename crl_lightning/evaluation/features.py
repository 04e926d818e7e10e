"""Running a frozen encoder over images, on every rank."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.data.labeled import LabeledBatch
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import require
from crl_lightning.networks import Encoder, evaluating, to_float


class Features(NamedTuple):
    """float32 `values` [N, D], with each image's label and catalogue row."""

    values: Tensor
    labels: Tensor
    rows: Tensor

    def select(self, chosen: Tensor) -> "Features":
        """The entries that a mask or an index chooses."""
        return Features(*(part[chosen.to(part.device)] for part in self))

    def to(self, device: torch.device | str) -> "Features":
        """The same features on `device`."""
        return Features(*(part.to(device) for part in self))


def encode(encoder: Encoder, batch: LabeledBatch) -> Features:
    """One batch's features, on the encoder's device, leaving the encoder as it was."""
    device = encoder.mean.device
    if len(batch.images):
        with evaluating(encoder):
            values = encoder(to_float(batch.images.to(device))).float()
    else:
        values = torch.empty(0, encoder.width)
    return Features(values, batch.labels, batch.rows).to(device)


def collect(parts: Iterable[Features]) -> Features:
    """Join every rank's batches, on the CPU and in row order. Every rank must call this."""
    everything = gather_objects([part.to("cpu") for part in parts])
    batches = [batch for of_rank in everything for batch in of_rank]
    batches.sort(key=lambda batch: batch.rows[:1].tolist())  # each holds a run of sorted rows
    features = Features(*map(torch.cat, zip(*batches, strict=True)))
    require(
        features.values.isfinite().all(),
        "The encoder's features are not finite: training has diverged. "
        "Lower --optimizer.lr or raise --method.temperature.",
    )
    return features
