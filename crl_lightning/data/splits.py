"""Deciding what is held out, so that no copy or group mate of a held-out image is trained on."""

from typing import NamedTuple

import numpy as np
import torch

from crl_lightning.augment.randomness import uniform
from crl_lightning.data.catalog import UNLABELED, Catalog, Groups
from crl_lightning.data.listing import Declared
from crl_lightning.data.record import Role, SplitRecord
from crl_lightning.data.units import draw_units, groups_that_are_classes, link

HELD_OUT_SHARE = 0.2
_MONITOR_ROWS, _MONITOR_ROWS_PER_CLASS = 2000, 10


class Split(NamedTuple):
    """Roles for the rows of the unlabelled and of the labelled catalogue, and their record."""

    data_roles: np.ndarray
    labeled_roles: np.ndarray
    record: SplitRecord


def split(
    data: Catalog,
    labeled: Catalog,
    labels: np.ndarray,
    training_groups: Groups | None,
    inherited: SplitRecord,
    seed: int,
) -> Split:
    """Split `labeled`, whose rows have `labels`, and carry the result over to `data`.

    `training_groups` are the groups of `data` from which a method draws its pairs, if it does.
    """
    hashes = np.unique(np.concatenate([data.hashes, labeled.hashes, inherited.hashes]))
    in_data, in_labeled, in_record = (
        np.searchsorted(hashes, source.hashes) for source in (data, labeled, inherited)
    )
    has_label = labels != UNLABELED
    image_labels = np.full(len(hashes), UNLABELED)
    image_labels[in_labeled[has_label]] = labels[has_label]

    memberships = [(in_record, inherited.units)]
    used_labels = inherited.used_labels
    data_groups = data.groups if training_groups is None else training_groups
    for places, groups in ((in_data, data_groups), (in_labeled, labeled.groups)):
        images = places[groups.rows]
        classes = groups_that_are_classes(images, groups.ids, image_labels)
        binding = ~np.isin(groups.ids, classes)  # a class is split within, not held out whole
        memberships.append((images[binding], groups.ids[binding]))
        if groups is training_groups and has_label.any():
            overlaps = (image_labels[images] != UNLABELED).any()
            used_labels |= (
                len(classes) > 0 if overlaps else set(labeled.classes) <= set(groups.names)
            )
    unit_of = link(len(hashes), memberships)

    def by_unit(images: np.ndarray, values: np.ndarray) -> np.ndarray:
        largest = np.zeros(len(hashes), values.dtype)
        np.maximum.at(largest, unit_of[images], values)
        return largest

    has_test = (has_label & (labeled.splits == Declared.TEST)).any()
    role_of = np.array([Role.TRAIN, Role.VALIDATION if has_test else Role.REPORTED, Role.REPORTED])
    declared = role_of[labeled.splits]
    roles = by_unit(
        np.concatenate([in_data, in_labeled, in_record]),
        np.concatenate([role_of[data.splits], declared, inherited.roles]),
    )
    settled = by_unit(in_record, inherited.settled)
    # Content alone decides the order, so names and file order do not; unseen images go first.
    shuffled = uniform(torch.from_numpy(hashes) + seed, 1)[:, 0].double().numpy()
    priority = by_unit(np.arange(len(hashes)), shuffled) + by_unit(in_record, inherited.trained)

    units = unit_of[in_labeled]

    def hold_out(role: Role, share: float) -> None:
        free = has_label & (roles[units] < role)
        new = free & ~settled[units]
        roles[draw_units(units[new], labels[new], priority, share)] = role
        if not (has_label & (roles[units] == role)).any():
            roles[draw_units(units[free], labels[free], priority, share)] = role

    given = {role: (has_label & (declared == role)).any() for role in Role}
    if not given[Role.REPORTED]:
        hold_out(Role.REPORTED, HELD_OUT_SHARE)
    if not given[Role.VALIDATION]:
        enough = max(_MONITOR_ROWS, _MONITOR_ROWS_PER_CLASS * len(labeled.classes))
        available = int((has_label & (roles[units] <= Role.MONITOR)).sum())
        hold_out(Role.MONITOR, min(HELD_OUT_SHARE, enough / max(1, available)))

    labeled_roles = np.where(has_label, roles[units], Role.UNUSED)
    for role in (Role.VALIDATION, Role.REPORTED):
        if given[role]:
            labeled_roles[(labeled_roles == role) & (declared != role)] = Role.UNUSED
    settled[units[has_label]] = True
    trained = np.zeros(len(hashes), bool)
    trained[in_record] = inherited.trained
    record = SplitRecord(
        hashes,
        unit_of,
        roles[unit_of].astype(np.int8),
        settled[unit_of],
        trained,
        bool(used_labels),
    )
    return Split(roles[unit_of[in_data]], labeled_roles, record)
