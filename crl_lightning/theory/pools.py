"""A labelled sample, arranged as the class pools from which positives and negatives are drawn."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from crl_lightning.errors import require

Mode = Literal["loo", "plugin"]
# A margin this small beside the scores is an error, so a collapsed encoder scores 1, not 0.
TIE = 1e-12
CHUNK_ELEMENTS = 2**18  # small enough to stay in a core's cache


def chunks(count: int, width: int) -> list[slice]:
    """Return slices of `count` rows, each short enough that [rows, `width`] fits the cache."""
    step = max(1, CHUNK_ELEMENTS // max(1, width))
    return [slice(start, start + step) for start in range(0, count, step)]


def class_weights(counts: Tensor, rho: Sequence[float] | None) -> Tensor:
    """Return `rho` scaled to sum to one, or by default the frequencies of `counts`."""
    weights = counts.double() if rho is None else torch.tensor(rho, dtype=torch.float64)
    require(
        weights.shape == counts.shape and (weights > 0).all() and weights.isfinite().all(),
        f"rho needs one positive weight for each of the {len(counts)} classes.",
    )
    return weights / weights.sum()


def check_sample(embeddings: Tensor, labels: Tensor, temperature: float) -> None:
    """Refuse mismatched shapes, non-finite embeddings and a temperature that is not positive."""
    require(
        embeddings.ndim == 2 and labels.shape == embeddings.shape[:1],
        f"Embeddings {list(embeddings.shape)} and labels {list(labels.shape)} do not match; "
        "give [N, D] and [N].",
    )
    require(embeddings.isfinite().all(), "The embeddings hold NaN or infinity.")
    require(0 < temperature < math.inf, f"The temperature is {temperature}; use a positive number.")


class ClassPools:
    """A sample's rows g = f / sqrt(T) in float64, sorted by class.

    In `plugin` mode the sample is the population. In `loo` mode an anchor is left out of its own
    class: as a positive, as a negative and in the class mean. With `second_views`, each negative
    brings both of its views, and the class means are those of both.
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        temperature: float,
        mode: Mode,
        rho: Sequence[float] | None,
        second_views: Tensor | None = None,
    ) -> None:
        check_sample(embeddings, labels, temperature)
        require(mode in ("loo", "plugin"), f"The mode is {mode}; use loo or plugin.")
        _, labels, self.counts = labels.cpu().unique(return_inverse=True, return_counts=True)
        self.left_out = int(mode == "loo")
        require(len(self.counts) > 1, "Bounds need at least two classes.")
        require(self.counts.min() > self.left_out, "loo needs two examples of every class.")

        self.labels, self._order = labels.sort(stable=True)
        self._temperature = temperature
        self.g = self.arrange(embeddings)
        self.views = [self.g] if second_views is None else [self.g, self.arrange(second_views)]
        self.squared_norm_limit = max(float(view.norm(dim=1).max()) for view in self.views) ** 2
        self.tie = TIE * self.squared_norm_limit
        self.starts = self.counts.cumsum(0) - self.counts
        self.rho = class_weights(self.counts, rho)
        self.tau = float(self.rho.square().sum())
        self.anchor_weights = (self.rho / self.counts)[self.labels]

        self.means = self.g.new_zeros(len(self.counts), self.g.shape[1])
        for view in self.views:
            self.means.index_add_(0, self.labels, view)
        self.means /= len(self.views) * self.counts[:, None]
        self.own_scores = torch.cat(
            [torch.linalg.vecdot(self.g[rows], self.own_means(rows)) for rows in self.chunks()]
        )

    @property
    def uniform(self) -> bool:
        """Whether every class is as likely as any other."""
        return bool(self.rho.max() - self.rho.min() <= 1e-12)

    def arrange(self, embeddings: Tensor) -> Tensor:
        """Return `embeddings` in the order and at the scale of `g`."""
        return embeddings.detach().cpu()[self._order].double().div_(self._temperature**0.5)

    def chunks(self) -> list[slice]:
        """Return slices that cover the rows of `g`, each small enough for the cache."""
        return chunks(*self.g.shape)

    def own_means(self, rows: slice) -> Tensor:
        """Return the mean of each of these anchors' own class, without the anchor in `loo` mode."""
        means, counts = self.means[self.labels[rows]], self.counts[self.labels[rows], None]
        if not self.left_out:
            return means
        own = torch.stack([view[rows] for view in self.views]).mean(dim=0)
        return means + (means - own) / (counts - 1)

    def members(self, classes: Tensor, places: Tensor) -> Tensor:
        """Return the row at each place in each class."""
        return self.starts[classes] + places

    def pool_sizes(self, anchors: Tensor) -> Tensor:
        """Return how many rows of its own class each anchor can be paired with."""
        return self.counts[self.labels[anchors]] - self.left_out

    def classmates(self, anchors: Tensor, places: Tensor) -> Tensor:
        """Return the row at each place in each anchor's class; `loo` mode skips the anchor."""
        rows = self.members(self.labels[anchors], places)
        return rows + self.left_out * (rows >= anchors)

    def scores(self, anchors: Tensor, table: Tensor, blocks: Tensor) -> Tensor:
        """Return each anchor's dot product with the mean of its `blocks` [M, b] of `table`."""
        scores = table.new_empty(len(anchors))
        for rows in chunks(len(anchors), table.shape[1]):
            first, *rest = blocks[rows].T
            total = table.index_select(0, first)
            for members in rest:
                total += table.index_select(0, members)
            scores[rows] = total.mul_(self.g.index_select(0, anchors[rows])).sum(dim=1)
        return scores / blocks.shape[1]
