"""What images and documents have in common."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.sources.listing import Items


@dataclass(frozen=True)
class Inputs:
    """Those of a source's items that can be used: row i is `items`' `indices[i]`.

    `signatures` [N, 48] holds those that were made while reading, and zeros for the others.
    """

    items: Items
    indices: np.ndarray
    sizes: np.ndarray
    ledger: Ledger
    signatures: np.ndarray | None = field(default=None, kw_only=True)

    largest_batch: ClassVar[int] = 256  # by default, in training

    def __len__(self) -> int:
        return len(self.sizes)

    def name(self, row: int) -> str:
        """What to call a row in a message."""
        return self.items.name(self.indices.item(row))

    def path(self, row: int) -> str | None:
        """The absolute path of a row that came from a file."""
        return self.items.path(self.indices.item(row))

    @property
    def at_hand(self) -> bool:
        """Whether a batch is only a copy, so that loader processes would not repay."""
        raise NotImplementedError

    def usual_size(self, encoder: str, device: str, asked: int | None) -> int | None:
        """The `image_size` for the encoder of that name: the `asked` one, if any."""
        raise NotImplementedError

    def volume(self, rows: np.ndarray, form: Any) -> int:
        """The pixels or tokens of `rows` that a check reads, with an encoder of that `form`."""
        raise NotImplementedError

    def oddities(self, form: Any) -> dict[str, int]:
        """Counts of what needed special care, by metric name."""
        return {}
