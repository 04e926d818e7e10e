"""Images that cannot be read: each is named and counted, and too many stop the command."""

import logging
from collections.abc import Iterable

from crl_lightning.errors import UserError

log = logging.getLogger(__name__)

_TOLERATED_COUNT, _TOLERATED_SHARE = 10, 0.01
_NAMED = 100
_ADVICE = {
    "images": "crl inspect lists them all",
    "documents": "for any that are not UTF-8, give an --encoding such as cp1252",
}


class Unreadable(UserError):
    """Raised by whatever loads an image. `row` is the image's, and the message names it."""

    def __init__(self, problem: str, row: int = -1) -> None:
        super().__init__(problem)
        self.row = row


class Ledger:
    """The `problems` that one process has met among the `count` images of the source `name`."""

    def __init__(self, name: str, count: int, noun: str = "images") -> None:
        self.name, self.count, self.noun = name, count, noun
        self.problems: dict[str, None] = {}

    @property
    def limit(self) -> float:
        """How many may be skipped. At least one image must be left."""
        return min(max(_TOLERATED_COUNT, _TOLERATED_SHARE * self.count), self.count - 1)

    def add(self, problems: Iterable[str]) -> None:
        """Warn of the problems that are new, and stop if there are now too many."""
        new = [problem for problem in dict.fromkeys(problems) if problem not in self.problems]
        self.problems |= dict.fromkeys(new)
        if new and len(self.problems) > self.limit:
            raise self.refusal()
        if new:
            counts = len(new), self.count, self.noun
            log.warning("Skipping %d unreadable of %d %s: %s", *counts, ", ".join(new))

    def refusal(self) -> UserError:
        """Return the error that lists the unreadable items."""
        named, more = list(self.problems)[:_NAMED], len(self.problems) > _NAMED
        return UserError(
            f"At least {len(self.problems)} of the {self.count} {self.noun} of {self.name} are "
            f"unreadable: {', '.join(named)}{', ...' * more}\n"
            f"Repair or remove them; {_ADVICE[self.noun]}."
        )
