"""Finding units: images that share a group or are copies, which a split must keep together."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

_AGREEMENT = 0.9  # leaves room for a few images filed differently in two sources


def _edges(pairs: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return the distinct pairs [2, E] as a sparse array."""
    return csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape).astype(np.int32)


def link(nodes: int, memberships: np.ndarray) -> np.ndarray:
    """Return a unit number for each node, given (image, group) pairs of nodes [2, E].

    Images of one group share a unit, as do groups that share an image.
    """
    return connected_components(_edges(memberships, (nodes, nodes)), directed=False)[1]


def copies(pictures: np.ndarray) -> np.ndarray:
    """Return pairs [2, E] that chain together the nodes with equal `pictures`."""
    order = np.argsort(pictures, kind="stable")
    same = np.flatnonzero(np.diff(pictures[order]) == 0)
    return np.stack([order[same], order[same + 1]])


def groups_that_are_classes(
    nodes: int, memberships: np.ndarray, labelings: np.ndarray, namesakes: np.ndarray
) -> np.ndarray:
    """Return the groups that are just the classes, or none if that is not so for every class.

    Takes (image, group) and (image, class) pairs, and the node that bears each class's name.
    Either each class has a group with exactly its labelled images, or each class that has grouped
    images has them in the group of its own name.
    """
    members = _edges(memberships, (nodes, nodes))
    labels = _edges(labelings, (nodes, len(namesakes)))
    overlap = (members.T @ labels).tocoo()
    groups, classes, shared = overlap.row, overlap.col, overlap.data
    labeled_members = members.T @ (labels.sum(axis=1) > 0)
    grouped = labels.T @ (members.sum(axis=1) > 0)

    same = (shared == labels.sum(axis=0)[classes]) & (shared == labeled_members[groups])
    named = (groups == namesakes[classes]) & (shared >= _AGREEMENT * grouped[classes])
    everywhere = len(np.unique(classes[same])) == len(namesakes)
    return groups[(same & everywhere) | (named & (named.sum() == np.count_nonzero(grouped)))]


def draw_units(
    units: np.ndarray, labels: np.ndarray, priority: np.ndarray, share: float
) -> np.ndarray:
    """Choose whole units holding about `share` of each class, and return them.

    `units` and `labels` describe the candidate rows. `priority`, indexed by unit, says which to
    take first. A class with two units or more gives at least one, and no class gives all it has.
    """
    if not len(units):
        return units
    # A unit of mixed classes counts towards its rarest.
    by_rarity = np.lexsort((labels, np.bincount(labels)[labels], units))
    candidates, first, sizes = np.unique(units[by_rarity], return_index=True, return_counts=True)
    strata = labels[by_rarity][first]
    totals = np.bincount(strata, sizes)[strata]
    order = np.lexsort((priority[candidates], sizes > totals / 2, strata))
    candidates, strata, sizes, totals = (a[order] for a in (candidates, strata, sizes, totals))
    before = np.cumsum(sizes) - sizes
    before -= before[np.searchsorted(strata, strata)]
    wanted = (before == 0) | (before + sizes / 2 <= share * totals)
    chosen = candidates[wanted & (before + sizes < totals)]
    for label in np.setdiff1d(labels, labels[~np.isin(units, chosen)]):
        chosen = chosen[chosen != units[labels == label][0]]
    return chosen
