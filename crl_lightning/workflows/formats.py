"""What earlier releases stored, in today's form. The files themselves are never rewritten."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3
_ADDED: dict[str, dict[str, Any]] = {
    "views": {"preset": "natural", "quarter_turns": False},
    "monitor": {"stop_on_plateau": False},
}


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any format so far, as one of `FORMAT_VERSION`."""
    if checkpoint["format_version"] == 1:  # it knew images by their bytes alone
        checkpoint["split"]["pictures"] = checkpoint["split"]["hashes"]
    return checkpoint | {"format_version": FORMAT_VERSION}


def upgrade_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run's settings, with those added since at the values that it was trained with."""
    if not isinstance(settings.get("views"), Mapping):
        return settings
    sections = {name: added | (settings.get(name) or {}) for name, added in _ADDED.items()}
    return {"freeze_batchnorm": False, **settings, **sections}
