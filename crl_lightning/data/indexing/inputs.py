"""What images and documents have in common."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.sources.listing import Items


@dataclass(frozen=True)
class Inputs:
    """A source's usable items: row i is `items`' `indices[i]`.

    `signatures` [N, 48] holds the near-copy signatures made while reading, or else zeros.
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
        """Return what messages call a row."""
        return self.items.name(self.indices.item(row))

    def path(self, row: int) -> str | None:
        """Return the absolute path of a row that came from a file."""
        return self.items.path(self.indices.item(row))

    @property
    def at_hand(self) -> bool:
        """Whether loading a batch only copies memory, so that workers would not be faster."""
        raise NotImplementedError

    def usual_size(self, encoder: str, device: str, asked: int | None) -> int | None:
        """Return the `image_size` for the encoder of that name: the `asked` one, if any."""
        raise NotImplementedError

    def volume(self, rows: np.ndarray, form: Any) -> int:
        """Count the pixels or tokens of `rows` that an evaluation reads with this input spec."""
        raise NotImplementedError

    def oddities(self, form: Any) -> dict[str, int]:
        """Count the inputs that needed special handling, by metric name."""
        return {}
