"""The error that a user can fix."""


class UserError(ValueError):
    """A mistake in the data or the settings. The message names the cause and the cure."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)
