"""Several sources as one, such as a data set's splits."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from crl_lightning.data.decoding.levels import Levels, extremes
from crl_lightning.data.sources.listing import (
    UNLABELED,
    Groups,
    Items,
    Listing,
    Names,
    Reading,
    Stamp,
)
from crl_lightning.data.sources.texts import TextItems


class _Joined(TextItems):
    """The items of several sources, one after another. It holds text if all of them do."""

    def __init__(self, parts: dict[str, Items]) -> None:
        self._parts = list(parts.items())
        self.starts = np.cumsum([0, *map(len, parts.values())])
        self.slow = any(part.slow for part in parts.values())
        self.holds_text = all(part.holds_text for part in parts.values())
        self.shareable = all(part.shareable for part in parts.values())

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _find(self, index: int) -> tuple[str, Items, int]:
        part = int(self.starts.searchsorted(index, "right")) - 1
        return *self._parts[part], index - self.starts.item(part)

    def read(self, index: int) -> bytes | np.ndarray:
        _, items, place = self._find(index)
        return items.read(place)

    def examine(self, index: int) -> Reading:
        _, items, place = self._find(index)
        return items.examine(place)

    def stored(self, index: int) -> bytes | np.ndarray:
        _, items, place = self._find(index)
        return items.stored(place)

    def value_extremes(self) -> np.ndarray | None:
        ends = [items.value_extremes() for _, items in self._parts]
        known = [each for each in ends if each is not None]
        return extremes(np.concatenate(known)) if known and len(known) == len(ends) else None

    def use(self, levels: Levels | None) -> None:
        super().use(levels)
        for _, items in self._parts:
            items.use(levels)

    def text(self, index: int) -> str:
        _, items, place = self._find(index)
        return cast(TextItems, items).text(place)

    def name(self, index: int) -> str:
        title, items, place = self._find(index)
        return f"{title}: {items.name(place)}"

    def path(self, index: int) -> str | None:
        _, items, place = self._find(index)
        return items.path(place)

    def stamp(self, index: int) -> Stamp | None:
        _, items, place = self._find(index)
        return items.stamp(place)


def join(parts: dict[str, Listing]) -> Listing:
    """Concatenate listings. Classes and groups are matched by name."""
    listings = list(parts.values())
    if len(listings) == 1:
        return listings[0]
    items = _Joined({title: listing.items for title, listing in parts.items()})
    rows = [each.groups.rows + start for each, start in zip(listings, items.starts, strict=False)]
    groups = _merge([Names(each.groups.ids, list(each.groups.names)) for each in listings])
    return Listing(
        items,
        _merge([listing.labels for listing in listings]),
        np.concatenate([listing.splits for listing in listings]),
        Groups(np.concatenate(rows), *groups),
        sum((listing.ignored for listing in listings), Counter[str]()),
        all(listing.groups_are_folders or not listing.groups.names for listing in listings),
        next((listing.doubt for listing in listings if listing.doubt), ""),
    )


def _merge(parts: Sequence[Names]) -> Names:
    names = list(dict.fromkeys(name for part in parts for name in part.names))
    index = {name: place for place, name in enumerate(names)}
    ids = [np.array([*map(index.get, part.names), UNLABELED])[part.ids] for part in parts]
    return Names(np.concatenate(ids), names)
