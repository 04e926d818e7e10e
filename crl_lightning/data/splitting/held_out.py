"""Training rows that are set aside, so that a loss can be measured on what it has not seen."""

import numpy as np

from crl_lightning.data.splitting.record import SplitRecord

_ENOUGH_UNITS = 20


def set_aside(split: SplitRecord, hashes: np.ndarray, wanted: float, or_seen: bool) -> np.ndarray:
    """Return a mask of the rows to hold out, chosen by content, with copies and small groups.

    Rows that the encoder has been trained on are taken last, and only with `or_seen`.
    """
    nodes = np.searchsorted(split.hashes, hashes)
    many = len(np.unique(split.units[nodes])) >= _ENOUGH_UNITS
    names = (split.units if many else split.pictures)[nodes]
    by_content = np.argsort(nodes, kind="stable")
    _, first, units, sizes = np.unique(
        names[by_content], return_index=True, return_inverse=True, return_counts=True
    )
    seen = np.bincount(units, split.encoded[nodes[by_content]]) > 0
    seen |= or_seen & (sizes > wanted)  # a large unit is a last resort too
    order = np.lexsort((first, sizes > wanted, seen))
    chosen = order[sizes[order].cumsum() - sizes[order] < wanted]
    chosen = chosen[or_seen | ~seen[chosen]]
    held = np.zeros(len(hashes), bool)
    held[by_content] = np.isin(units, chosen)
    return held
