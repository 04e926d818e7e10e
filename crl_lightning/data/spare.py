"""Training rows that are set aside, so that a loss can be measured on what it has not seen."""

import numpy as np

from crl_lightning.data.record import SplitRecord

_ENOUGH_UNITS = 20


def set_aside(
    split: SplitRecord, hashes: np.ndarray, wanted: float, unseen_first: bool
) -> np.ndarray:
    """Which of the rows with these `hashes`: by content, with their copies and any small groups.

    With `unseen_first`, what an earlier run has not trained on goes first.
    """
    nodes = np.searchsorted(split.hashes, hashes)
    many = len(np.unique(split.units[nodes])) >= _ENOUGH_UNITS
    names, by_content = (
        (split.units if many else split.pictures)[nodes],
        np.argsort(nodes, kind="stable"),
    )
    _, first, units, sizes = np.unique(
        names[by_content], return_index=True, return_inverse=True, return_counts=True
    )
    seen = np.bincount(units, split.trained[nodes[by_content]] & unseen_first) > 0
    order = np.lexsort((first, seen, sizes > wanted))
    chosen = order[sizes[order].cumsum() - sizes[order] < wanted]
    held = np.zeros(len(hashes), bool)
    held[by_content] = np.isin(units, chosen)
    return held
