"""Choosing which near copies stay together, so that no chain of them takes in the whole data."""

import numpy as np

from crl_lightning.data.splitting.units import link

_LARGEST_SHARE, _ALWAYS_ALLOWED = 0.1, 50  # of a source's units, in one chain


def joinable(pairs: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return which `pairs` [2, E] of units to join. They come with the closest first.

    `members` [units, sources] says which sources each unit has rows in.
    """
    limits = np.maximum(_ALWAYS_ALLOWED, _LARGEST_SHARE * members.sum(axis=0))
    chains = link(len(members), pairs)
    totals = np.stack([np.bincount(chains, column) for column in members.T], axis=1)
    joined = (totals <= limits).all(axis=1)[chains[pairs[0]]]
    # A chain that is too long is built up from its closest pairs, as far as the limits allow.
    parents, sizes = dict[int, int](), members.astype(int)

    def root(unit: int) -> int:
        while (parent := parents.get(unit, unit)) != unit:
            parents[unit] = parents.get(parent, parent)
            unit = parent
        return unit

    for place in np.flatnonzero(~joined).tolist():
        first, second = map(root, pairs[:, place].tolist())
        joined[place] = first == second or (sizes[first] + sizes[second] <= limits).all()
        if joined[place] and first != second:
            parents[first] = second
            sizes[second] += sizes[first]
    return joined
