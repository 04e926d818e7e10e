"""The lines that show the user how a command read the data, including what it inferred."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from crl_lightning.data import Corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import abridge

_MOST_LISTED = 20


def describe_data(corpus: Corpus) -> dict[str, str]:
    """Return the lines on the split, and on how the sources were read."""
    indexes = [corpus.labeled] if corpus.data is corpus.labeled else [corpus.data, corpus.labeled]
    facts = {"labels": describe_labels(corpus), **describe_sources(*indexes)}
    if count := len(np.unique(corpus.split.near)):
        facts["copies"] = f"{count:,} examples are near copies of others"
    return facts


def describe_sources(*indexes: DataIndex) -> dict[str, str]:
    """Return lines on the last index's classes, and on every index's splits and ignored files."""
    labeled, facts = indexes[-1], {}
    if labeled.classes:
        counts = np.bincount(labeled.labels[labeled.labels != UNLABELED]).tolist()
        classes = zip(labeled.classes, counts, strict=True)
        facts["classes"] = abridge([f"{name} ({count:,})" for name, count in classes], _MOST_LISTED)
    splits = np.bincount(np.concatenate([each.splits for each in indexes])).tolist()
    if len(splits) > 1:
        declared = [f"{Declared(i).name.lower()} ({n:,})" for i, n in enumerate(splits) if n]
        facts["splits"] = abridge(declared, _MOST_LISTED)
    if labeled.groups_are_folders and labeled.groups.names:
        facts["groups"] = f"{len(labeled.groups.names):,} folders, which no split divides"
    for levels in (each.levels for each in indexes if each.deep and each.levels):
        facts["pixels"] = describe_pixels(levels.spans)
    if ignored := sum((each.ignored for each in indexes), Counter[str]()).most_common():
        facts["ignored"] = abridge(
            [f"{count:,} {kind or 'other'}" for kind, count in ignored], _MOST_LISTED
        )
    return facts


def describe_pixels(spans: Iterable[Iterable[float]]) -> str:
    """Return a line on the values that are read as black and white."""
    return "; in floating point, ".join(f"{a:g} is black and {b:g} is white" for a, b in spans)


def describe_labels(corpus: Corpus) -> str:
    """Return a line on the split of the labelled data."""
    if not corpus.has_labels:
        return "none"
    train, validation, test = (
        len(corpus.rows(*roles))
        for roles in ([Role.TRAIN], [Role.MONITOR, Role.VALIDATION], [Role.TEST])
    )
    return (
        f"{len(corpus.labeled.classes):,} classes; {train:,} for training, {validation:,} for "
        f"validation, {test:,} for testing{'; used labels' if corpus.split.used_labels else ''}"
    )
