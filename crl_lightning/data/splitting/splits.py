"""Deciding what is held out, so that no copy or group mate of a held-out image is trained on.

Images and groups are nodes of one graph, known by the hash of their content or name. So they are
recognised in both indexes, and in an earlier run's record. Copies and near copies are tied.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from crl_lightning.augment.randomness import uniform
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.scan import content_hash
from crl_lightning.data.near.joining import joinable
from crl_lightning.data.near.search import NearCopies
from crl_lightning.data.sources.listing import UNLABELED, Declared, Groups, Names
from crl_lightning.data.splitting.record import SIGNATURE_BYTES, Role, SplitRecord
from crl_lightning.data.splitting.units import copies, draw_units, groups_that_are_classes, link

HELD_OUT_SHARE = 0.2
_MONITOR_ROWS, _MONITOR_ROWS_PER_CLASS = 2000, 10


class Split(NamedTuple):
    """Roles for the rows of the unlabelled and of the labelled index, and their record."""

    data_roles: np.ndarray
    labeled_roles: np.ndarray
    record: SplitRecord


class _Graph(NamedTuple):
    hashes: np.ndarray
    memberships: np.ndarray
    paired: np.ndarray
    used_labels: bool


def split(
    data: DataIndex,
    labeled: DataIndex,
    labels: np.ndarray,
    training_groups: Groups | None,
    inherited: SplitRecord,
    seed: int,
    near: NearCopies,
) -> Split:
    """Split `labeled`, whose rows have `labels`, and carry the result over to `data`.

    `training_groups` are the groups of `data` from which a method draws its pairs, if it does.
    """
    graph = _graph(data, labeled, labels, training_groups, inherited)
    hashes = graph.hashes
    in_data, in_labeled, in_record = (
        np.searchsorted(hashes, source.hashes) for source in (data, labeled, inherited)
    )
    pictures = hashes.copy()
    for nodes, source in ((in_record, inherited), (in_data, data), (in_labeled, labeled)):
        known = source.pictures != source.hashes
        pictures[nodes[known]] = source.pictures[known]
    ties = np.concatenate([graph.memberships, copies(pictures)], axis=1)
    pairs, joined = _near_pairs(hashes, ties, near, inherited, [in_data, in_labeled])
    unit_of = link(len(hashes), np.hstack([ties, pairs[:, joined]]))
    signatures = np.zeros((len(hashes), SIGNATURE_BYTES), np.int8)
    _, ours, theirs = np.intersect1d(hashes, near.hashes, True, return_indices=True)
    signatures[ours] = near.signatures[theirs]
    units, has_label = unit_of[in_labeled], labels != UNLABELED

    def by_unit(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        largest = np.zeros(len(hashes), values.dtype)
        np.maximum.at(largest, unit_of[nodes], values)
        return largest

    has_test = (has_label & (labeled.splits == Declared.TEST)).any()
    role_of = np.array([Role.TRAIN, Role.VALIDATION if has_test else Role.TEST, Role.TEST])
    declared = role_of[labeled.splits]
    roles = by_unit(
        np.concatenate([in_data, in_labeled, in_record]),
        np.concatenate([role_of[data.splits], declared, inherited.roles]),
    )
    settled = by_unit(in_record, inherited.settled)
    # Content alone decides the order, so names and file order do not; unseen images go first.
    content = by_unit(in_labeled, labeled.hashes.view(np.uint64)).view(np.int64)
    shuffled = uniform(torch.from_numpy(content) + seed, 1)[:, 0].double().numpy()
    priority = shuffled + by_unit(in_record, inherited.trained)

    def hold_out(role: Role, share: float) -> None:
        free = has_label & (roles[units] < role)
        new = free & ~settled[units]
        roles[draw_units(units[new], labels[new], priority, share)] = role
        if not (has_label & (roles[units] == role)).any():
            roles[draw_units(units[free], labels[free], priority, share)] = role

    given = {role: (has_label & (declared == role)).any() for role in Role}
    if not given[Role.TEST]:
        hold_out(Role.TEST, HELD_OUT_SHARE)
    if not given[Role.VALIDATION]:
        enough = max(_MONITOR_ROWS, _MONITOR_ROWS_PER_CLASS * len(labeled.classes))
        available = int((has_label & (roles[units] <= Role.MONITOR)).sum())
        hold_out(Role.MONITOR, min(HELD_OUT_SHARE, enough / max(1, available)))

    labeled_roles = np.where(has_label, roles[units], Role.UNUSED)
    for role in (Role.VALIDATION, Role.TEST):
        if given[role]:
            labeled_roles[(labeled_roles == role) & (declared != role)] = Role.UNUSED
    settled[units[has_label]] = True
    record = SplitRecord(
        **graph._asdict(),
        pictures=pictures,
        units=unit_of,
        roles=roles[unit_of].astype(np.int8),
        settled=settled[unit_of],
        trained=np.isin(hashes, inherited.hashes[inherited.trained]),
        encoded=np.isin(hashes, inherited.hashes[inherited.encoded]),
        signatures=signatures,
        near=pairs,
        joined=joined,
    )
    return Split(roles[unit_of[in_data]], labeled_roles, record)


def _near_pairs(
    hashes: np.ndarray,
    ties: np.ndarray,
    near: NearCopies,
    inherited: SplitRecord,
    sources: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return all the pairs [2, E] of nodes that are near copies, and which of them share a unit."""
    present = np.isin(near.pairs, hashes).all(axis=0)
    pairs = np.searchsorted(hashes, near.pairs[:, present])
    if near.joined is not None:
        return pairs, near.joined[present]
    in_record = np.searchsorted(hashes, inherited.hashes)
    earlier = in_record[inherited.near]
    units = link(len(hashes), np.hstack([ties, earlier[:, inherited.joined]]))
    members = np.stack([np.bincount(units[rows], minlength=len(hashes)) > 0 for rows in sources], 1)
    # What an earlier run put on different sides stays there.
    roles = np.full(len(hashes), -1)
    roles[in_record] = inherited.roles
    joined = (roles[pairs] < 0).any(axis=0) | np.equal(*roles[pairs])
    joined[joined] = joinable(units[pairs[:, joined]], members)
    return np.hstack([earlier, pairs]), np.hstack([inherited.joined, joined])


def keep_divided_folders(
    data_index: DataIndex, inherited: SplitRecord
) -> tuple[DataIndex, SplitRecord]:
    """Respect an earlier run that put one folder's images on both sides of a split.

    Such a folder is no group, or all of it would be held out. If any of its images was trained on,
    all count as trained on, so that they earn no certificate.
    """
    if not data_index.groups_are_folders or not len(inherited.hashes):
        return data_index, inherited
    rows, ids, names = data_index.groups
    known = np.isin(data_index.hashes[rows], inherited.hashes)
    entries, folders = np.searchsorted(inherited.hashes, data_index.hashes[rows[known]]), ids[known]
    sides = np.zeros((len(names), len(Role)), bool)
    sides[folders, inherited.roles[entries]] = True
    divided = sides.sum(axis=1) > 1
    trained = inherited.trained.copy()
    trained[entries[divided[folders] & np.isin(folders, folders[trained[entries]])]] = True
    whole = np.flatnonzero(~divided[ids])
    groups = Groups(rows[whole], *Names(ids, list(names)).select(whole))
    return replace(data_index, groups=groups), replace(inherited, trained=trained)


def _name_hashes(names: Sequence[str]) -> np.ndarray:
    return np.array(
        [content_hash(name.encode(errors="surrogateescape")) for name in names], np.int64
    )


def _memberships(data_index: DataIndex, groups: Groups) -> np.ndarray:
    return np.stack([data_index.hashes[groups.rows], _name_hashes(groups.names)[groups.ids]])


def _graph(
    data: DataIndex,
    labeled: DataIndex,
    labels: np.ndarray,
    training_groups: Groups | None,
    inherited: SplitRecord,
) -> _Graph:
    """Return the nodes and their memberships, leaving out the groups that are classes."""
    data_groups = data.groups if training_groups is None else training_groups
    sources = [_memberships(data, data_groups), inherited.hashes[inherited.memberships]]
    if data.groups_are_folders and data.groups is not data_groups:
        sources.append(_memberships(data, data.groups))
    if labeled.groups is not data_groups:
        sources.append(_memberships(labeled, labeled.groups))
    class_hashes = _name_hashes(labeled.classes)
    known = [data.hashes, labeled.hashes, inherited.hashes, class_hashes]
    hashes = np.unique(np.concatenate([*known, *(source[1] for source in sources)]))
    sources = [np.searchsorted(hashes, source) for source in sources]

    has_label = labels != UNLABELED
    labelings = np.stack([np.searchsorted(hashes, labeled.hashes), labels])[:, has_label]
    namesakes = np.searchsorted(hashes, class_hashes)
    classes = np.concatenate(
        [groups_that_are_classes(len(hashes), source, labelings, namesakes) for source in sources]
    )
    paired = np.isin(hashes, inherited.hashes[inherited.paired])
    if training_groups is not None:
        paired[sources[0][1]] = True
    images, groups = np.concatenate(sources, axis=1)
    # With no image in common, the names are all there is to go by.
    disjoint = has_label.any() and not np.isin(images[paired[groups]], labelings[0]).any()
    used_labels = (
        inherited.used_labels or paired[classes].any() or (disjoint and paired[namesakes].all())
    )
    binding = np.unique((images * len(hashes) + groups)[~np.isin(groups, classes)])
    memberships = np.stack(np.divmod(binding, len(hashes))).astype(np.int32)
    return _Graph(hashes, memberships, paired, bool(used_labels))
