"""A labelled sample, arranged as the class pools from which positives and negatives are drawn."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from crl_lightning.errors import require

Mode = Literal["loo", "plugin"]


class ClassPools:
    """Rows g = f / sqrt(T) in float64, sorted by class.

    In `plugin` mode the sample is the population. In `loo` mode an anchor is left out of its own
    class: as a positive, as a negative and in the class mean.
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        temperature: float,
        mode: Mode,
        rho: Sequence[float] | None,
    ) -> None:
        require(
            embeddings.ndim == 2 and labels.shape == embeddings.shape[:1],
            f"Embeddings {list(embeddings.shape)} and labels {list(labels.shape)} do not match; "
            "give [N, D] and [N].",
        )
        require(embeddings.isfinite().all(), "The embeddings hold NaN or infinity.")
        require(temperature > 0, f"The temperature is {temperature}; use a positive number.")
        require(mode in ("loo", "plugin"), f"The mode is {mode}; use loo or plugin.")
        _, labels, self.counts = labels.cpu().unique(return_inverse=True, return_counts=True)
        self.left_out = int(mode == "loo")
        require(len(self.counts) > 1, "Bounds need at least two classes.")
        require(self.counts.min() > self.left_out, "loo needs two examples of every class.")

        self.labels, order = labels.sort(stable=True)
        self.g = embeddings.detach().cpu().double()[order] / temperature**0.5
        self.starts = self.counts.cumsum(0) - self.counts
        weights = self.counts.double() if rho is None else torch.tensor(rho, dtype=torch.float64)
        require(
            weights.shape == self.counts.shape and (weights > 0).all(),
            f"rho needs one positive weight for each of the {len(self.counts)} classes.",
        )
        self.rho = weights / weights.sum()
        self.tau = float(self.rho.square().sum())
        self.anchor_weights = (self.rho / self.counts)[self.labels]

        sums = self.g.new_zeros(len(self.counts), self.g.shape[1]).index_add_(
            0, self.labels, self.g
        )
        self.means = sums / self.counts[:, None]
        own_sums = sums[self.labels] - self.left_out * self.g
        self.own_scores = (self.g * own_sums).sum(1) / (self.counts[self.labels] - self.left_out)

    def members(self, classes: Tensor, places: Tensor) -> Tensor:
        """The row at each place in each class."""
        return self.starts[classes] + places

    def classmates(self, anchors: Tensor, places: Tensor) -> Tensor:
        """The row at each place in each anchor's own pool, which in `loo` mode skips the anchor."""
        rows = self.members(self.labels[anchors], places)
        return rows + self.left_out * (rows >= anchors)
