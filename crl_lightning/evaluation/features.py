"""Running a frozen encoder over images, on every rank."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.data.labeled import LabeledBatch
from crl_lightning.data.positives import PositiveBatch, Positives
from crl_lightning.data.spill import allocate
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import Diverged
from crl_lightning.networks import Encoder, evaluating


class Features(NamedTuple):
    """float32 `values` [N, D], with each image's label and catalogue row."""

    values: Tensor
    labels: Tensor
    rows: Tensor

    def select(self, chosen: Tensor) -> Features:
        """The entries that a mask or an index chooses."""
        if chosen.dtype == torch.bool and chosen.all():
            return self
        places = torch.arange(len(self.rows), device=self.rows.device)[chosen.to(self.rows.device)]
        values = self.values
        room = allocate(len(places), values.shape[1], values.device, values.dtype).to(values.device)
        values = torch.index_select(values, 0, places, out=room)
        return Features(values, self.labels[places], self.rows[places])

    def chunks(self, size: int, device: torch.device | None) -> Iterator[Features]:
        """So many entries at a time, on `device`: the whole may not fit there, or in memory."""
        for parts in zip(*(part.split(max(1, size)) for part in self), strict=True):
            yield Features(*parts).to(device or self.values.device)

    def to(self, device: torch.device | str) -> Features:
        """The same features on `device`."""
        return Features(*(part.to(device) for part in self))


def encode(encoder: Encoder, batch: LabeledBatch) -> Features:
    """One batch's features, on the encoder's device, leaving the encoder as it was."""
    device = encoder.device
    if len(batch.images):
        with evaluating(encoder):
            values = encoder(encoder.prepared(batch.images.to(device))).float()
    else:
        values = torch.empty(0, encoder.width)
    return Features(values, batch.labels, batch.rows).to(device)


def collect(parts: Iterable[Features]) -> Features:
    """Join every rank's batches, on the CPU and in row order. Every rank must call this."""
    everything = gather_objects([part.to("cpu") for part in parts])
    batches = [batch for of_rank in everything for batch in of_rank]
    batches.sort(key=lambda batch: batch.rows[:1].tolist())  # each holds a run of sorted rows
    features = Features(*map(torch.cat, zip(*batches, strict=True)))
    if not features.values.isfinite().all():
        raise Diverged("the encoder's features are")
    return features


class Extraction:
    """The features of up to `count` images, on the CPU. Every rank must add a batch at a time."""

    def __init__(self, encoder: Encoder, count: int) -> None:
        self.encoder, self._filled = encoder, 0
        numbers = torch.empty(2, count, dtype=torch.long)
        self._room = Features(allocate(count, encoder.width), *numbers)

    def add(self, batch: LabeledBatch) -> None:
        """Encode this rank's batch, and keep every rank's."""
        joined = collect([encode(self.encoder, batch)])
        for room, part in zip(self._room, joined, strict=True):
            room[self._filled : self._filled + len(part)] = part
        self._filled += len(joined.rows)

    @property
    def features(self) -> Features:
        """What has been added, in row order."""
        return Features(*(room[: self._filled] for room in self._room))


def encode_positives(
    encoder: Encoder, positives: Positives, batches: Iterable[PositiveBatch]
) -> Tensor:
    """The features [positives, examples, D] of all ranks' `batches`. Each must call this."""
    parts = []
    for batch in batches:
        views = positives.render(batch, encoder.device)
        with evaluating(encoder):
            values = encoder(views.flatten(0, 1)).float().unflatten(0, views.shape[:2])
        parts.append(Features(values.transpose(0, 1), batch.places, batch.places).to("cpu"))
    return collect(parts).values.transpose(0, 1)
