"""The lines that show how a command read its data, so that no guess goes unseen."""

from collections import Counter

import numpy as np

from crl_lightning.data import Corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.splitting.record import Role

_MOST_LISTED = 20


def describe_data(corpus: Corpus) -> dict[str, str]:
    """Return the lines on the split, and on how the sources were read."""
    data_indexes = (
        [corpus.labeled] if corpus.data is corpus.labeled else [corpus.data, corpus.labeled]
    )
    facts = {"labels": describe_labels(corpus), **describe_sources(*data_indexes)}
    if count := len(np.unique(corpus.split.near)):
        facts["copies"] = f"{count:,} examples are near copies of others"
    return facts


def describe_sources(*data_indexes: DataIndex) -> dict[str, str]:
    """Return the lines on the last one's classes, and on all their splits and ignored files."""
    labeled, facts = data_indexes[-1], {}
    if labeled.classes:
        counts = np.bincount(labeled.labels[labeled.labels != UNLABELED]).tolist()
        classes = zip(labeled.classes, counts, strict=True)
        facts["classes"] = _listed([f"{name} ({count:,})" for name, count in classes])
    splits = np.bincount(np.concatenate([each.splits for each in data_indexes])).tolist()
    if len(splits) > 1:
        declared = [f"{Declared(i).name.lower()} ({n:,})" for i, n in enumerate(splits) if n]
        facts["splits"] = _listed(declared)
    if labeled.groups_are_folders and labeled.groups.names:
        facts["groups"] = f"{len(labeled.groups.names):,} folders, which no split divides"
    for levels in (each.levels for each in data_indexes if each.deep and each.levels):
        spans = [f"{low:g} is black and {high:g} is white" for low, high in levels.spans]
        facts["pixels"] = "; in floating point, ".join(spans)
    if ignored := sum((each.ignored for each in data_indexes), Counter[str]()).most_common():
        facts["ignored"] = _listed([f"{count:,} {kind or 'other'}" for kind, count in ignored])
    return facts


def _listed(texts: list[str]) -> str:
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def describe_labels(corpus: Corpus) -> str:
    """Return a line on the split of the labelled data."""
    if not corpus.has_labels:
        return "none"
    train, monitor, test_set = (
        len(corpus.rows(*roles))
        for roles in ([Role.TRAIN], [Role.MONITOR, Role.VALIDATION], [Role.TEST])
    )
    return (
        f"{len(corpus.labeled.classes):,} classes; {train:,} for training, {monitor:,} for "
        f"validation, {test_set:,} for testing{'; used labels' if corpus.split.used_labels else ''}"
    )
