"""Running a frozen encoder over images, on every rank."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.data.decoding.on_disk import allocate
from crl_lightning.data.modules.labeled import LabeledBatch
from crl_lightning.data.sampling.positives import PositiveBatch, Positives
from crl_lightning.distributed import copy_from_rank_zero, gather_objects, sum_over_ranks
from crl_lightning.errors import Diverged
from crl_lightning.networks import Encoder, evaluating


class Features(NamedTuple):
    """The `labels` and index `rows` of N examples, and their float32 `values` [N, D].

    Features that are shared among the ranks have a mask `held` [N], and `values` then has only this
    rank's entries. Every rank must make the same calls on shared features.
    """

    values: Tensor
    labels: Tensor
    rows: Tensor
    held: Tensor | None = None

    @property
    def own(self) -> Features:
        """The entries whose values this rank has."""
        held = slice(None) if self.held is None else self.held
        return Features(self.values, self.labels[held], self.rows[held])

    def own_places(self, places: Tensor) -> Tensor:
        """Return the positions in `values` of the entries at `places` that this rank holds."""
        return places if self.held is None else self.held.cumsum(0)[places[self.held[places]]] - 1

    def select(self, chosen: Tensor) -> Features:
        """Return the entries that a mask or an index chooses."""
        if chosen.dtype == torch.bool and chosen.all():
            return self
        places = torch.arange(len(self.rows), device=self.rows.device)[chosen.to(self.rows.device)]
        values, own = self.values, self.own_places(places)
        room = allocate(len(own), values.shape[1], values.device, values.dtype).to(values.device)
        values = torch.index_select(values, 0, own, out=room)
        held = None if self.held is None else self.held[places]
        return Features(values, self.labels[places], self.rows[places], held)

    def chunks(self, size: int, device: torch.device | None) -> Iterator[Features]:
        """Yield this rank's entries on `device`, `size` at a time, since all may not fit there."""
        for parts in zip(*(part.split(max(1, size)) for part in self.own[:3]), strict=True):
            yield Features(*parts).to(device or self.values.device)

    def total(self, own: Tensor) -> Tensor:
        """Return the sum over all entries, given the sum over this rank's."""
        return own if self.held is None else sum_over_ranks(own)

    def joined(self, own: Tensor) -> Tensor:
        """Return a result for each of the N entries on the CPU, given this rank's results."""
        if self.held is None:
            return own.cpu()
        dtype = torch.uint8 if own.dtype == torch.bool else own.dtype
        every = torch.zeros(len(self.held), *own.shape[1:], dtype=dtype)
        every[self.held] = own.to("cpu", dtype)
        return sum_over_ranks(every).to(own.dtype)

    def whole(self) -> Features:
        """Return the same entries with all of their values, on the CPU."""
        return Features(self.joined(self.values), self.labels.cpu(), self.rows.cpu())

    def agreed(self, tensor: Tensor) -> Tensor:
        """Return rank 0's `tensor` for shared features, since machines may round differently."""
        if self.held is not None:
            copy_from_rank_zero([tensor := tensor.contiguous()])
        return tensor

    def to(self, device: torch.device | str) -> Features:
        """Return the same features on `device`."""
        held = None if self.held is None else self.held.to(device)
        return Features(self.values.to(device), self.labels.to(device), self.rows.to(device), held)


def encode(encoder: Encoder, batch: LabeledBatch) -> Features:
    """Return one batch's features on the CPU, without changing the encoder's state."""
    if len(batch.inputs):
        with evaluating(encoder):
            values = encoder(encoder.prepared(batch.inputs)).float()
    else:
        values = torch.empty(0, encoder.width)
    return Features(values, batch.labels, batch.rows).to("cpu")


def collect(parts: Iterable[Features]) -> Features:
    """Join every rank's batches, on the CPU and in row order. Every rank must call this."""
    everything = gather_objects([part.to("cpu") for part in parts])
    batches = [batch for of_rank in everything for batch in of_rank]
    batches.sort(key=lambda batch: batch.rows[:1].tolist())  # each holds a run of sorted rows
    features = Features(*map(torch.cat, zip(*(batch[:3] for batch in batches), strict=True)))
    if not features.values.isfinite().all():
        raise Diverged("the encoder's features are")
    return features


def encode_positives(
    encoder: Encoder,
    positives: Positives,
    batches: Iterable[PositiveBatch],
    project: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return `project` of the features of all ranks' `batches`: [positives, examples, D].

    Every rank must call this.
    """
    parts = []
    for batch in batches:
        views = positives.render(batch, encoder.device)
        with evaluating(encoder):
            values = encoder(views.flatten(0, 1)).float().unflatten(0, views.shape[:2])
        parts.append(Features(project(values).transpose(0, 1), batch.places, batch.places))
    return collect(parts).values.transpose(0, 1)
