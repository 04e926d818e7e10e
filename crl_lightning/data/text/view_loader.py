"""How sampled rows become batches of ids."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data.decoding import cache
from crl_lightning.data.sampling.view_loader import Examples, HostBatch, ViewLoader
from crl_lightning.data.sources.listing import Groups
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import require
from crl_lightning.networks import TextSpec

Unit = Literal["documents", "windows", "sentences"]
ABSENT = -1  # a row that stands for no text
_SENTENCES_A_BATCH = 256


class TextLoader(ViewLoader):
    """Loads token ids. A row is a sentence, a document, or one of the windows that tile it.

    A document's view is a window at a random place in it. Document d has the rows from
    `firsts[d]` to `firsts[d + 1]`.
    """

    def __init__(self, documents: Documents, form: TextSpec, unit: Unit) -> None:
        self.tokens, self.form, self.noun = documents.tokens(form), form, unit
        self.largest_batch = _SENTENCES_A_BATCH if unit == "sentences" else documents.largest_batch
        self._name, self._starts = documents.ledger.name, self.tokens.bounds
        self.firsts, lengths = np.arange(len(documents) + 1), np.diff(self._starts)
        if unit == "sentences":
            self.firsts = self.tokens.firsts.array
        elif unit == "windows":
            counts = -(-lengths // form.room)
            self.firsts = np.append(0, counts.cumsum())
            owners = np.repeat(np.arange(len(counts)), counts)
            offsets = lengths[owners] * (np.arange(len(owners)) - self.firsts[owners])
            starts = self._starts[owners] + offsets // counts[owners]
            self._starts = np.append(starts, self._starts[-1])
        self.view_bytes = 8 * form.window
        self.volume = min(form.room, int(lengths.sum()) // max(1, int(self.firsts[-1])) + 1)

    @property
    def starts(self) -> np.ndarray:
        """The offset of each row's first token, followed by the end of the last row."""
        return self.tokens.starts.array if self.noun == "sentences" else self._starts

    @property
    def place(self) -> str:
        return f"tokens cached in {cache.folder()}"

    def examples(self, rows: np.ndarray, hashes: np.ndarray, groups: Groups | None) -> Examples:
        """Return these documents' parts, grouped by document. Lone sentences are left out."""
        if self.noun == "documents":
            return super().examples(rows, hashes, groups)
        counts = np.diff(self.firsts)[rows]
        counts = np.where(counts > (self.noun == "sentences"), counts, 0)
        require(
            np.count_nonzero(counts) > 1,
            f"{self._name} leaves {np.count_nonzero(counts)} document(s) to train on"
            f"{' that have two sentences or more' * (self.noun == 'sentences')}. Add some, or cut "
            "a long one into chapters.",
        )
        shifts = self.firsts[rows] - (counts.cumsum() - counts)
        parts, owners = np.arange(counts.sum()) + np.repeat(shifts, counts), np.repeat(rows, counts)
        return Examples(parts, np.arange(self.firsts[-1]), Groups(parts, owners, []))

    def load(
        self, rows: np.ndarray, keys: np.ndarray, replacements: Callable[[int], np.ndarray]
    ) -> HostBatch:
        flat = rows.flatten()
        starts = self.starts[flat] + np.zeros_like(keys)
        ends = np.where(flat == ABSENT, starts, self.starts[flat + 1])
        if self.noun == "documents":
            starts += keys % (np.maximum(0, ends - starts - self.form.room) + 1)
            ends = np.minimum(ends, starts + self.form.room)
        ids = self.tokens.padded(starts.ravel(), ends.ravel())
        # The ids stay on the host, where the encoder reads them.
        return HostBatch(torch.from_numpy(ids), torch.from_numpy(flat), torch.from_numpy(keys), [])

    def batch_bytes(self, rows: int, views: int) -> int:
        return rows * views * self.view_bytes

    def shown(self, views: Tensor) -> list[list[str]]:
        return [
            [self.form.decode(ids) for ids in example] for example in views.transpose(0, 1).tolist()
        ]
