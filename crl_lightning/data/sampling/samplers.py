"""Which images make up each batch, as a function of the seed, the epoch and the position.

A sampler draws the whole global batch, so the result is the same for any number of ranks.
"""

from collections.abc import Mapping
from typing import Literal, Protocol

import numpy as np

from crl_lightning.data.sources.listing import Groups
from crl_lightning.errors import require

Rho = Literal["frequencies", "uniform"] | dict[str, float]
_ORDER, _TUPLES, _KEYS = range(3)  # independent streams under one seed


class Sampler(Protocol):
    """Draws examples of `slots` images each; an epoch is as many examples as there are `rows`."""

    rows: np.ndarray
    slots: int

    def draw(self, seed: int, epoch: int, index: int, batch_size: int) -> np.ndarray:
        """Return the rows of one batch: [slots, batch_size]."""


def view_keys(seed: int, epoch: int, index: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return one int64 key for each view of a batch."""
    return np.random.default_rng([seed, _KEYS, epoch, index]).integers(2**63, size=shape)


def place_in_class(labels: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Return each entry's position within its class, from 0, in the order of `keys`."""
    # NumPy sorts 16 bits by radix, which is several times faster.
    labels = labels.astype(np.int16) if labels.max(initial=0) < 2**15 else labels
    order = np.argsort(labels, kind="stable") if keys is None else np.lexsort((keys, labels))
    counts, places = np.bincount(labels), np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return places


class ShuffledSampler:
    """Draws every row once an epoch, in a new order."""

    slots: int = 1

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self._order, self._order_key = rows, (-1, -1)

    def draw(self, seed: int, epoch: int, index: int, batch_size: int) -> np.ndarray:
        if self._order_key != (seed, epoch):
            self._order = np.random.default_rng([seed, _ORDER, epoch]).permutation(self.rows)
            self._order_key = seed, epoch
        return self._order[None, index * batch_size : (index + 1) * batch_size]


class LatentClassSampler:
    """Tuples of the latent-class model, in memory proportional to the number of memberships.

    The slots are the anchor, a block of positives from the anchor's group, and `negatives` blocks,
    each from a group drawn afresh from rho, which may be the anchor's own.
    """

    def __init__(
        self,
        groups: Groups,
        rows: np.ndarray,
        hashes: np.ndarray,
        rho: Rho = "frequencies",
        negatives: int = 0,
        block_size: int = 1,
    ) -> None:
        self.negatives, self.block_size = negatives, block_size
        self.slots = 1 + block_size * (1 + negatives)
        self.rows = rows
        allowed = np.isin(groups.rows, rows)
        # Copies count once, or an anchor could meet itself under another name.
        _, first, content = np.unique(hashes[rows], return_index=True, return_inverse=True)
        contents = content[np.searchsorted(rows, groups.rows[allowed])]
        ids, contents = np.divmod(
            np.unique(groups.ids[allowed] * len(first) + contents), len(first)
        )
        self._members = rows[first][contents]
        present, self._starts, self._sizes = np.unique(ids, return_index=True, return_counts=True)

        if isinstance(rho, Mapping):
            weights = _declared_weights(rho, groups, present)
        else:
            require(
                rho in ("frequencies", "uniform"),
                f"rho is {rho}; use frequencies, uniform or a dict.",
            )
            weights = self._sizes if rho == "frequencies" else np.ones(len(present))
        count = np.count_nonzero(weights)
        require(
            count > 1,
            f"latent_class needs two groups or more to train on, and found {count}. "
            "Use class folders or a CSV with path and group columns, or use --method simclr.",
        )
        cumulative = np.cumsum(weights)
        self._cumulative = cumulative / cumulative[-1]

    def classmates(self, examples: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return fixed rows [size, examples], distinct if possible, and each example's group."""
        rng = np.random.default_rng(0)
        chosen = np.searchsorted(self._cumulative, rng.random(examples), "right")
        sizes = self._sizes[chosen].tolist()
        places = [np.resize(rng.choice(n, min(n, size), replace=False), size) for n in sizes]
        return self._members[self._starts[chosen] + np.transpose(places)], chosen

    def draw(self, seed: int, epoch: int, index: int, batch_size: int) -> np.ndarray:
        rng = np.random.default_rng([seed, _TUPLES, epoch, index])
        chosen = np.searchsorted(
            self._cumulative, rng.random((1 + self.negatives, batch_size)), "right"
        )
        starts, sizes = self._starts[chosen], self._sizes[chosen]
        anchors = rng.integers(sizes[0])
        steps = 1 + rng.integers(np.maximum(sizes[0] - 1, 1), size=(self.block_size, batch_size))
        positives = (anchors + steps) % sizes[0]
        shape = (self.negatives, self.block_size, batch_size)
        negatives = starts[1:, None] + rng.integers(sizes[1:, None], size=shape)
        places = [starts[0] + anchors, starts[0] + positives, negatives.reshape(-1, batch_size)]
        return self._members[np.vstack(places)]


def _declared_weights(rho: Mapping[str, float], groups: Groups, present: np.ndarray) -> np.ndarray:
    declared = {str(name): weight for name, weight in rho.items()}
    unknown = sorted(declared.keys() - set(groups.names))
    require(not unknown, f"method.rho names groups that the data lacks: {unknown[:5]}. Check them.")
    names = [groups.names[group] for group in present]
    missing = [name for name in names if name not in declared]
    require(not missing, f"method.rho has no weight for {missing[:5]}. Give one; 0 leaves it out.")
    weights = np.array([declared[name] for name in names], float)
    require(((weights >= 0) & np.isfinite(weights)).all(), "method.rho needs weights of 0 or more.")
    return weights
