"""A source whose validation and test sets are named outright."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crl_lightning.data.sources.joined import join
from crl_lightning.data.sources.listing import Declared, Listing
from crl_lightning.errors import require


@dataclass(frozen=True)
class Parts:
    """A `base` source with further ones, all of whose items are in the split of that name."""

    base: Any
    val: Any = None
    test: Any = None

    @property
    def held_out(self) -> dict[Declared, Any]:
        """The parts that were given."""
        given = {Declared.VAL: self.val, Declared.TEST: self.test}
        return {split: source for split, source in given.items() if source is not None}

    def listing(self, base: Listing, read: Callable[[Any], Listing]) -> Listing:
        """Return the listing of the `base` with those of the other parts."""
        listings = {"train": base}
        for split, source in self.held_out.items():
            name, listing = split.name.lower(), read(source)
            require(
                listing.labels.names,
                f"--{name} has no labels. Put each class in its own folder, or add a label column.",
            )
            require(
                listing.items.holds_text == base.items.holds_text,
                f"--{name} and the labelled data must both be images, or both be text.",
            )
            listing.doubt = listing.doubt and f"has a --{name} that {listing.doubt}"
            listing.splits = np.full(len(listing.items), int(split))
            if listing.groups_are_folders:  # clips are often numbered anew in each split
                groups = [f"{name}/{group}" for group in listing.groups.names]
                listing.groups = listing.groups._replace(names=groups)
            listings[name] = listing
        return join(listings)
