"""What a person should know of their data before training on it, as plain values."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from crl_lightning.data.decoding.levels import Span
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.sampling.positives import distinct_rows
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.splitting import units
from crl_lightning.data.splitting.corpus import Corpus
from crl_lightning.data.splitting.record import Role, SplitRecord

_SAMPLED, _SAMPLED_SIZE, _SIZES_SHOWN = 64, (32, 32), 5
_GREY_LEVELS, _DARK_LEVEL = 2, 32


@dataclass(frozen=True)
class Survey:
    """A source's summary. `classes` counts train, val and test images; None is no label.

    `sizes` are the commonest, as (height, width, images). `grey` and `dark` are shares of a sample.
    `pixel_ranges` hold black and white, where the images have more than 8 bits.
    """

    name: str
    images: int
    splits: dict[str, int]
    classes: dict[str | None, list[int]]
    groups: int
    shorter_side: tuple[int, int, int]  # least, median and greatest
    sizes: list[tuple[int, ...]]
    grey: float
    dark: float
    unreadable: list[str]
    ignored: dict[str, int]
    pixel_ranges: list[Span]

    @classmethod
    def of(cls, data_index: DataIndex) -> Survey:
        """Count an index's images, and look at a sample of them."""
        images, names = data_index.images, [*data_index.classes, None]
        table = np.zeros((len(names), len(Declared)), int)
        np.add.at(table, (data_index.labels, data_index.splits), 1)
        sizes, counts = np.unique(images.sizes, axis=0, return_counts=True)
        shorter, looks = images.sizes.min(axis=1), []
        for row in distinct_rows(data_index, np.arange(len(data_index)), _SAMPLED).tolist():
            with suppress(Unreadable):
                pixels = images.open(row, _SAMPLED_SIZE)
                looks.append(
                    [np.ptp(pixels, axis=2).max() <= _GREY_LEVELS, pixels.max() < _DARK_LEVEL]
                )
        grey, dark = np.mean(looks or [[0, 0]], axis=0).tolist()
        return cls(
            name=data_index.name,
            images=len(data_index),
            splits={split.name.lower(): int(table[:, split].sum()) for split in Declared},
            classes={
                name: row for name, row in zip(names, table.tolist(), strict=True) if any(row)
            },
            groups=len(data_index.groups.names),
            shorter_side=(int(shorter.min()), images.typical_side(), int(shorter.max())),
            sizes=[
                (*sizes[place].tolist(), int(counts[place]))
                for place in np.argsort(-counts, kind="stable")[:_SIZES_SHOWN]
            ],
            grey=grey,
            dark=dark,
            unreadable=list(images.ledger.problems),
            ignored=dict(data_index.ignored.most_common()),
            pixel_ranges=data_index.levels.spans if data_index.deep and data_index.levels else [],
        )


class Copy(NamedTuple):
    """One of several images that are copies or near copies of one another."""

    name: str
    split: str
    label: str | None


@dataclass(frozen=True)
class Duplicates:
    """Sets of copies. A set that spans splits and has several labels is in both those lists."""

    across_splits: list[list[Copy]]
    across_classes: list[list[Copy]]
    others: list[list[Copy]]

    @classmethod
    def of(
        cls, data_indexes: list[DataIndex], corpus: Corpus | None, record: SplitRecord
    ) -> Duplicates:
        """Find the copies in the data and in any labelled source, which comes last.

        `record` has the near copies, even where the labels allow no `corpus`.
        """
        splits = [data_index.splits.copy() for data_index in data_indexes]
        # A drawn test set can have copies in the data.
        if corpus is not None and len(data_indexes) > 1:
            drawn = (corpus.roles == Role.TEST) & (splits[-1] == Declared.TRAIN)
            splits[-1][drawn] = Declared.TEST
        pictures = np.concatenate([data_index.pictures for data_index in data_indexes])
        hashes = np.concatenate([data_index.hashes for data_index in data_indexes])
        order = np.argsort(hashes)
        pairs = record.hashes[record.near[:, record.joined]]
        near = order[np.searchsorted(hashes[order], pairs[:, np.isin(pairs, hashes).all(axis=0)])]
        places = units.link(len(hashes), np.hstack([units.copies(pictures), near]))
        counts = np.bincount(places)
        sets: dict[int, list[Copy]] = {}
        for entry in np.flatnonzero(counts[places] > 1).tolist():
            source = int(entry >= len(data_indexes[0]))
            data_index, row = data_indexes[source], entry - source * len(data_indexes[0])
            name, label = data_index.images.name(row), data_index.labels[row]
            if len(data_indexes) > 1:
                name = data_index.images.path(row) or f"{data_index.name}, {name}"
            split = Declared(splits[source][row]).name.lower()
            copy = Copy(name, split, None if label == UNLABELED else data_index.classes[label])
            sets.setdefault(int(places[entry]), []).append(copy)
        found = cls([], [], [])
        for copies in sets.values():
            kinds = [found.across_splits] * (len({copy.split for copy in copies}) > 1)
            kinds += [found.across_classes] * (len({copy.label for copy in copies} - {None}) > 1)
            distinct = len(data_indexes) == 1 or len({copy.name for copy in copies}) > 1
            for kind in kinds or [found.others] * distinct:
                kind.append(copies)
        return found
