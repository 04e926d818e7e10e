"""The errors that a user can fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A mistake in the data or the settings. The message names the cause and the cure."""


class Diverged(UserError):
    """Numbers that are no longer finite. `what` ends in its verb, as in "the loss is"."""

    cure = "lower --optimizer.lr or raise any --method.temperature, and use a new --out"

    def __init__(self, what: str, step: int | None = None) -> None:
        self.step = step
        self.evidence = f"{what} not finite" + ("" if step is None else f" by step {step}")
        super().__init__(f"Training diverged: {self.evidence}. L{self.cure[1:]}.")


def brief(error: BaseException) -> str:
    """The start of a library's complaint, to go in the middle of a line."""
    text = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
    return text[:200].rstrip(".: ") or type(error).__name__


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def needing_room(path: Path) -> Iterator[None]:
    """Report a full disk with `path`, since the error of a write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise UserError(
            f"Cannot write to {path}: {error.strerror}. What was saved before is whole. "
            "Make room, and run the same command again."
        ) from error
