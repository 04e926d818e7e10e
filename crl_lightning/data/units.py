"""Units: the sets of images that a split must keep together."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from crl_lightning.data.catalog import UNLABELED

_AGREEMENT = 0.9  # leaves room for a few copies filed under two classes


def link(count: int, memberships: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A unit number for each of `count` images, given (images, their groups) pairs of arrays.

    Images of one group share a unit, as do groups that share an image.
    """
    sources, targets = [np.arange(count)], [np.arange(count)]
    for images, groups in memberships:
        _, first, group_index = np.unique(groups, return_index=True, return_inverse=True)
        sources.append(images)
        targets.append(images[first][group_index])
    edges = np.concatenate(sources), np.concatenate(targets)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def groups_that_are_classes(
    images: np.ndarray, groups: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """The groups that coincide with a class, provided that every class has one; otherwise none.

    Image `images[i]` is in group `groups[i]`, and `labels` has an entry for each image.
    """
    known = labels[images] != UNLABELED
    images, groups = distinct_pairs(images[known], groups[known])[:2]
    pair_groups, pair_labels, overlap = distinct_pairs(groups, labels[images])
    class_sizes = np.bincount(labels[np.unique(images)])
    larger = np.maximum(np.bincount(groups)[pair_groups], class_sizes[pair_labels])
    matches = overlap >= _AGREEMENT * larger
    everywhere = len(np.unique(pair_labels[matches])) == np.count_nonzero(class_sizes) > 1
    return pair_groups[matches & everywhere]


def distinct_pairs(
    first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs of non-negative integers, sorted, as two arrays, and their counts."""
    span = second.max(initial=0) + 1
    codes, counts = np.unique(first * span + second, return_counts=True)
    return codes // span, codes % span, counts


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
