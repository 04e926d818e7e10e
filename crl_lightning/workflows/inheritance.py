"""The settings that a pretraining takes from its own checkpoint, or from the run it starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crl_lightning.augment import ViewsConfig
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.methods import METHODS, Method
from crl_lightning.reporting.record import flat_settings
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.formats import is_pretraining, upgrade_settings

Settings = dict[str, Any]
_MACHINE = ("accelerator", "num_nodes", "workers", "cache", "progress")  # of `trainer`
_NULL_IS_A_VALUE = ("method", "encoder_args")  # elsewhere it leaves a setting open
_INCIDENTAL = {"out", "devices", "trainer", "monitor", "certificate", "wandb", "checkpoint"}
_INCIDENTAL |= {"check_every_n_steps"}
_PLACES = ("data", "labeled", "unlabeled", "val", "test", "run", "weights")
_ENCODER = ("encoder", "stem", "image_size", "freeze_batchnorm")
_HANDED_DOWN = (
    "data",
    "labeled",
    *_ENCODER,
    "encoder_args",
    "batch_size",
    "split_seed",
)


def resumed(stored: Mapping[str, Any], given: Settings) -> list[Settings]:
    """The layers of a later start's settings: the run's own, and those that are `given`."""
    own: Settings = {**upgrade_settings(stored), "devices": None}
    own["trainer"] = {k: v for k, v in own["trainer"].items() if k not in _MACHINE}
    if "method" in own and _changes(given, own, "method"):  # its options would not even parse
        del own["method"]
    return filled(own, given)


def filled(base: Settings, given: Settings) -> list[Settings]:
    """Layers in which `base` decides what `given` leaves out or leaves open."""
    stated = _without_nulls(given)
    stated |= {
        name: _without_nulls(value)
        for name, value in stated.items()
        if isinstance(value, Mapping) and name not in _NULL_IS_A_VALUE
    }
    return [base, stated]


def started_from(stored: Mapping[str, Any], given: Settings) -> list[Settings]:
    """The same for a new run that starts from the weights of another."""
    earlier = upgrade_settings(stored)
    require(
        given.get("encoder") in (None, earlier["encoder"]),
        f"--init_from brings its own encoder, {earlier['encoder']}. Leave --encoder out.",
    )
    own = {name: earlier[name] for name in _HANDED_DOWN}
    if given.get("data") is None:  # other files need not share it
        own["encoding"] = earlier.get("encoding")
    if given.get("labeled") is None and (given.get("data") is None or earlier["labeled"]):
        own |= {name: earlier.get(name) for name in ("val", "test")}
    own["seed"] = (earlier["seed"] + 1) % 2**32  # or it would see the same views again
    if given.get("epochs") is None and given.get("max_steps") is None:
        own |= {name: earlier[name] for name in ("epochs", "max_steps")}
        given = {
            name: value for name, value in given.items() if name not in ("epochs", "max_steps")
        }
    own |= {n: earlier[n] for n in ("method", "optimizer") if not _changes(given, earlier, n)}
    own["views"] = views_after(earlier, given)
    if "method" not in own or given.get("image_size") not in (None, earlier["image_size"]):
        own["views"].pop("size", None)
    kept = ("data", *_ENCODER)
    return [own, {k: v for k, v in given.items() if v is not None or k not in kept}]


def settle_default_optimizer(own: Settings, given: Settings) -> bool:
    """Drop the optimiser that a recipe chose from `own`, unless it still suits; say if it stays.

    A rate that names no optimiser is meant for AdamW, and the recipe was for its own method.
    """
    asked = given.get("optimizer")
    asked = _without_nulls(asked) if isinstance(asked, Mapping) else {}
    if "name" in asked:
        return False
    if "method" not in own or asked.keys() & {"lr", "weight_decay"}:
        own.pop("optimizer", None)
    return "optimizer" in own


def views_after(pretraining: Mapping[str, Any], given: Settings) -> Settings:
    """A pretraining's views. Those left to the method, the preset or the size are open again."""
    views, size = upgrade_settings(pretraining)["views"], pretraining["image_size"]
    of_method = METHODS.get(pretraining["method"]["name"], Method).default_views
    usual = plain(ViewsConfig(preset=views["preset"]).filled(of_method).for_size(size))
    own = {k: v for k, v in views.items() if k == "preset" or v != usual[k]}
    if isinstance(given.get("views"), Mapping) and "preset" in given["views"]:
        own.pop("albumentations", None)
    return own


def trains(settings: Mapping[str, Any]) -> bool:
    """Whether these are the settings of a run that takes steps, and so can resume."""
    return "method" in settings or settings.get("protocol") == "sgd"


def changed_from_defaults(settings: Settings, schema: type = PretrainConfig) -> Settings:
    """The part of a whole config object that its author wrote."""
    defaults, changed = plain(schema()), {}
    for name, value in settings.items():
        usual = defaults[name]
        if value != usual and isinstance(value, Mapping) and name not in _NULL_IS_A_VALUE:
            changed[name] = {key: item for key, item in value.items() if item != usual[key]}
        elif value != usual:
            changed[name] = value
    return changed


def refuse_other_settings(
    folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Refuse `given` unless it differs from `stored` only in what may change between starts."""
    old, new = _identity(upgrade_settings(stored)), _identity(given)
    other_command = is_pretraining(stored) != is_pretraining(given)
    require(not other_command, f"{folder} holds a different run. Choose another --out.")
    names = [name for name in new | old if old.get(name) != new.get(name)]
    names = ["method.name"] if "method.name" in names else names
    differences = "; ".join(f"its {n} is {old.get(n)}, not {new.get(n)}" for n in names[:5])
    cure = "Choose another --out."
    if is_pretraining(given):
        cure = (
            "To resume it, leave such settings out. To change them, choose another --out, with "
            f"--init_from {folder} to keep its weights."
        )
    require(not names, f"{folder} holds a different run: {differences}.\n{cure}")


def _identity(settings: Mapping[str, Any]) -> Settings:
    identity = flat_settings({k: v for k, v in settings.items() if k not in _INCIDENTAL})
    if trains(settings):  # its inputs may move: the fingerprint knows them
        every = flat_settings(settings)
        fixed = ["trainer.precision", "monitor.stop_on_plateau"]
        fixed += ["monitor.every_n_steps"] * bool(every.get("monitor.stop_on_plateau"))
        identity |= {name: every.get(name) for name in fixed} | dict.fromkeys(_PLACES)
    return identity


def _without_nulls(settings: Mapping[str, Any]) -> Settings:
    return {
        name: value for name, value in settings.items() if value is not None or name == "clip_norm"
    }


def _changes(given: Mapping[str, Any], earlier: Mapping[str, Any], section: str) -> bool:
    """Whether another method or optimiser is named."""
    asked = given.get(section)
    name = earlier[section].get("name")
    return isinstance(asked, Mapping) and asked.get("name", name) != name
