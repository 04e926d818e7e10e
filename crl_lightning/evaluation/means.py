"""Nearest-class-mean and few-shot classifiers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data.sampling.samplers import place_in_class
from crl_lightning.evaluation.accuracy import hits_of
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead, chunk_rows


class ClassMeans:
    """Builds classifiers from the class means of centred, normalised features.

    A class with no training example is never predicted.
    """

    def __init__(self, train: Features, classes: int, device: torch.device | None = None) -> None:
        self.train, self.classes, self.device = train, classes, device or train.values.device
        self.centre = train.total(train.values.sum(dim=0)).to(self.device) / len(train.rows)

    def head(self, examples: Features | None = None, by_cosine: bool = False) -> LinearHead:
        """Return a head whose weights are the class means of `examples`, by default of all."""
        examples, width = examples or self.train, len(self.centre)
        sums = self.centre.new_zeros(self.classes, width)
        for part in examples.chunks(chunk_rows(self.device, width), self.device):
            sums.index_add_(0, part.labels, F.normalize(part.values - self.centre))
        sums = examples.total(sums)
        counts = torch.bincount(examples.labels, minlength=self.classes).to(self.device)
        means = F.normalize(sums) if by_cosine else sums / counts.clamp(min=1)[:, None]
        return LinearHead(means, (-means @ self.centre).where(counts > 0, -torch.inf))

    def draws(self, shots: int, count: int, seed: int = 0) -> Iterator[Features]:
        """Yield `count` random sets of `shots` examples a class, or all of a smaller class."""
        labels, generator = self.train.labels.cpu().numpy(), torch.Generator().manual_seed(seed)
        for _ in range(count):
            order = torch.randperm(len(labels), generator=generator).numpy()
            yield self.train.select(torch.from_numpy(order[place_in_class(labels[order]) < shots]))

    def few_shot_hits(self, test: Features, shots: int, count: int, seed: int = 0) -> Tensor:
        """Return where the nearest mean by cosine is right, in each draw: bool [count, N]."""
        heads = (self.head(examples, by_cosine=True) for examples in self.draws(shots, count, seed))
        return torch.stack([hits_of(head, test) for head in heads])
