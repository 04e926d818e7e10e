"""The base class of the loaders that turn sampled rows into views, of images or of text."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl_lightning.augment import StandardViews
from crl_lightning.data.sources.listing import Groups


class HostBatch(NamedTuple):
    """What the host has loaded for `rows` [M], with the `keys` [V, M] that seed their views.

    `inputs` holds uint8 images, or the views' token ids [V * M, L]. `skipped` names the unreadable
    images whose examples were replaced.
    """

    inputs: Tensor
    rows: Tensor
    keys: Tensor
    skipped: list[str]

    def parts(self, count: int) -> Iterator[HostBatch]:
        """Yield the batch in pieces of `count` rows, each with all of its views."""
        inputs = self.inputs.unflatten(0, (len(self.inputs) // len(self.rows), len(self.rows)))
        for first in range(0, len(self.rows), count):
            own = slice(first, first + count)
            yield HostBatch(inputs[:, own].flatten(0, 1), self.rows[own], self.keys[:, own], [])


class Examples(NamedTuple):
    """The `rows` that a sampler draws from, with every row's hash and any `groups`."""

    rows: np.ndarray
    hashes: np.ndarray
    groups: Groups | None


class ViewLoader:
    """Makes views in two stages: `load` runs on the host, and `on_device` where training runs."""

    noun: str  # what messages call the rows
    largest_batch: int  # the largest default batch size
    volume: int  # about how many pixels or tokens a view has
    view_bytes: int  # the most memory that one view takes on the device
    crops_on_host = False
    views: StandardViews | None = None  # the augmentations that run on the device

    @property
    def in_memory(self) -> bool:
        """Whether loading a batch only copies memory."""
        return True

    @property
    def decodes(self) -> bool:
        """Whether each epoch decodes the inputs again."""
        return False

    @property
    def place(self) -> str:
        """Where the inputs are kept, in words."""
        raise NotImplementedError

    def batch_bytes(self, rows: int, views: int) -> int:
        """Return the size of a `HostBatch` of so many rows, each with so many views."""
        raise NotImplementedError

    def load(
        self, rows: np.ndarray, keys: np.ndarray, replacements: Callable[[int], np.ndarray]
    ) -> HostBatch:
        """Load N examples, given as `rows` [slots, N] and `keys` [V, slots * N].

        If example n is unreadable, it is replaced by example n of `replacements(1)`, then by that
        of `replacements(2)`, and so on. So the batch keeps its shape, and a tuple stays whole.
        """
        raise NotImplementedError

    def sent(self, batch: HostBatch, device: torch.device) -> HostBatch:
        """Return the batch with its tensors where `on_device` needs them."""
        return batch

    def on_device(self, batch: HostBatch) -> Tensor:
        """Return the views: float32 images [V * M, 3, S, S] in [0, 1], or ids [V * M, L]."""
        return batch.inputs

    def examples(self, rows: np.ndarray, hashes: np.ndarray, groups: Groups | None) -> Examples:
        """Return what training draws from, given the `rows` of the index that it may use."""
        return Examples(rows, hashes, groups)

    def keep_on(self, device: torch.device, rows: np.ndarray) -> None:
        """Move `rows` to the training device for good, if that helps and they fit."""

    def shown(self, views: Tensor) -> Any:
        """Return views [slots, N, ...] as the report shows them."""
        return views.cpu()
