"""Sampling spans of consecutive sentences."""

from typing import Any, cast

import numpy as np

from crl_lightning.data.modules.pretraining import PretrainDataModule
from crl_lightning.data.sampling.positives import EXAMPLES, SCORING_EPOCH, Positives
from crl_lightning.data.sampling.samplers import Sampler, ShuffledSampler
from crl_lightning.data.text.view_loader import ABSENT, TextLoader
from crl_lightning.errors import require


class NeighborSampler(ShuffledSampler):
    """Draws, once an epoch, a span that starts at each sentence but a document's last.

    A span has `slots` consecutive sentences, and those past the document's end are `ABSENT`.
    """

    def __init__(self, sentences: np.ndarray, firsts: np.ndarray, slots: int) -> None:
        self.firsts, self.slots = firsts, slots
        super().__init__(sentences[sentences + 1 < self.ends(sentences)])

    def ends(self, sentences: np.ndarray) -> np.ndarray:
        """Return, for each sentence, the number of the first sentence after its document."""
        return self.firsts[np.searchsorted(self.firsts, sentences, "right")]

    def draw(self, seed: int, epoch: int, index: int, batch_size: int) -> np.ndarray:
        starts = super().draw(seed, epoch, index, batch_size)
        runs = starts + np.arange(self.slots)[:, None]
        return np.where(runs < self.ends(starts), runs, ABSENT)


class NeighborDataModule(PretrainDataModule):
    """Gives token ids [`span`, N, L] of consecutive sentences. See `PretrainDataModule`."""

    unit = "sentences"

    def __init__(self, *args: Any, span: int = 2, **options: Any) -> None:
        self.span = span
        super().__init__(*args, **options)

    def build_sampler(self) -> Sampler:
        require(isinstance(self.view_loader, TextLoader), "Only text has neighbouring sentences.")
        return NeighborSampler(
            self.examples().rows, cast(TextLoader, self.view_loader).firsts, self.span
        )

    def positives(self) -> Positives:
        sampler = cast(NeighborSampler, self.sampler)
        pairs = sampler.draw(0, SCORING_EPOCH, 0, EXAMPLES)[:2]
        return Positives(
            self.corpus.data, self.view_loader, pairs, 1, sampler.ends(pairs[0]), self.form
        )
