"""Settings that have no effect on the module that is to be trained."""

from collections.abc import Mapping
from typing import Any

from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.methods.trainable import Trainable
from crl_lightning.reporting.record import flat_settings
from crl_lightning.workflows.config import TrainerConfig
from crl_lightning.workflows.settings import merge


def ignored_settings(module: Trainable, trainer: TrainerConfig) -> dict[str, str]:
    """Return the dotted name of each such setting, with the reason."""
    ignored = dict(module.ignored_settings)
    if trainer.compile and not module.has_networks_to_compile:
        ignored["trainer.compile"] = "does not go with masked text, which is never compiled"
    return ignored


def refuse_ignored_flags(
    module: Trainable, trainer: TrainerConfig, flags: Mapping[str, Any]
) -> None:
    """Refuse those among a new run's `flags`, which are the command's keywords.

    The others come from a recipe, a file or an earlier run, which may serve other settings too.
    """
    given = flat_settings(merge(plain(flags)))
    for name, reason in ignored_settings(module, trainer).items():
        require(name not in given, f"--{name} {reason}. Leave it out.")
