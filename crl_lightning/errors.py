"""The errors that a user can fix."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A mistake in the data or the settings. The message says what is wrong and how to fix it."""


class Diverged(UserError):
    """Training gave NaN or infinity. `what` is a subject and verb, as in "the loss is"."""

    advice = "lower --optimizer.lr or raise any --method.temperature, and use a new --out"

    def __init__(self, what: str, step: int | None = None) -> None:
        self.step = step
        self.evidence = f"{what} not finite" + ("" if step is None else f" by step {step}")
        super().__init__(f"Training diverged: {self.evidence}. L{self.advice[1:]}.")


def brief(error: BaseException) -> str:
    """Return the first line of an error's message, shortened to fit inside a sentence."""
    text = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
    return text[:200].rstrip(".: ") or type(error).__name__


def abridge(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names with commas, and say how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + f" and {more:,} more" * (more > 0)


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def needing_room(path: Path) -> Iterator[None]:
    """Turn a full disk into a `UserError` that names `path`, which the `OSError` does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise UserError(
            f"Cannot write to {path}: {error.strerror}. What was saved before is intact. "
            "Make room, and run the same command again."
        ) from error
