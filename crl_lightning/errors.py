"""The errors that a user can fix."""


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
    return text[:200].rstrip(".:") or type(error).__name__


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)
