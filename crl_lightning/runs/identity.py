"""The settings as a run stores them, and which of them make it the same run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.config.schema import PLUGINS, SOURCES, VIEW_SECTIONS
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import object_name
from crl_lightning.reporting.record import flat_settings
from crl_lightning.runs.migrations import is_pretraining, upgrade_settings

_MAY_CHANGE = {"out", "devices", "trainer", "monitor", "certificate", "wandb", "checkpoint"}
_MAY_CHANGE |= {"check_every_n_steps", *PLUGINS}
_PLACES = (*SOURCES, "run", "weights", "teacher", "method.teacher")  # the fingerprint knows them


def storable(config: Any) -> Any:
    """Return the config with plain data in place of its pipelines and callbacks.

    Loggers are left out, since their arguments may hold credentials.
    """
    changes: dict[str, Any] = {}
    for name in VIEW_SECTIONS:
        if (views := getattr(config, name, None)) and views.albumentations is not None:
            pipeline = plain(UserPipeline(views.albumentations).as_dict())
            changes[name] = replace(views, albumentations=pipeline)
    if hasattr(config, "callbacks"):
        named = [c if isinstance(c, str | Mapping) else object_name(c) for c in config.callbacks]
        changes |= {"callbacks": named, "loggers": []}
    return replace(config, **changes)


def takes_steps(settings: Mapping[str, Any]) -> bool:
    """Return whether these are the settings of a run that trains, and so can resume."""
    return "method" in settings or settings.get("protocol") == "sgd"


def refuse_other_settings(folder: Path, stored: Any, given: Any) -> None:
    """Refuse the `given` config if it differs from `stored` in more than a resume may change."""
    stored, given = upgrade_settings(plain(stored)), plain(given)
    other_command = is_pretraining(stored) != is_pretraining(given)
    require(not other_command, f"{folder} holds a different run. Choose another --out.")
    old, new = _identity(stored), _identity(given)
    names = [name for name in new | old if old.get(name) != new.get(name)]
    names = ["method.name"] if "method.name" in names else names
    differences = "; ".join(f"its {n} is {old.get(n)}, not {new.get(n)}" for n in names[:5])
    advice = "Choose another --out."
    if is_pretraining(given):
        advice = (
            "To resume it, leave such settings out. To change them, choose another --out, with "
            f"--init_from {folder} to keep its weights."
        )
    require(not names, f"{folder} holds a different run: {differences}.\n{advice}")


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    identity = flat_settings({k: v for k, v in settings.items() if k not in _MAY_CHANGE})
    if takes_steps(settings):
        every = flat_settings(settings)
        fixed = ["trainer.precision", "monitor.stop_on_plateau"]
        fixed += ["monitor.every_n_steps"] * bool(every.get("monitor.stop_on_plateau"))
        identity |= {name: every.get(name) for name in fixed}
        identity |= dict.fromkeys(_PLACES)
    return identity
