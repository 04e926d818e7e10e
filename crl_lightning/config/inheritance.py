"""The settings that a run takes from its own checkpoint, or from the run that it starts from."""

from collections.abc import Mapping

from crl_lightning.augment import ViewsConfig
from crl_lightning.config.schema import PretrainConfig, RunConfig
from crl_lightning.config.settings import Settings, merge
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.methods import METHODS, Method

_OF_THE_MACHINE = ("accelerator", "num_nodes", "workers", "cache", "progress")  # in `trainer`
_NULL_IS_A_VALUE = ("method", "encoder_args")  # elsewhere it leaves a setting open
_LENGTH = ("epochs", "max_steps")
_ALWAYS_SET = ("data", "encoder", "weights", "stem", "image_size", "freeze_batchnorm")
_INHERITED = (*_ALWAYS_SET, "labeled", "encoder_args", "batch_size", "split_seed")


def filled(base: Settings, given: Settings) -> Settings:
    """Return `given`, with the value in `base` for each setting that it omits or leaves null."""
    stated = _without_nulls(given)
    stated |= {
        name: _without_nulls(value)
        for name, value in stated.items()
        if isinstance(value, Mapping) and name not in _NULL_IS_A_VALUE
    }
    return merge(base, stated)


def resumed(stored: RunConfig, given: Settings) -> Settings:
    """Return the settings of a run that is started again: its own, under those that are given."""
    own = plain(stored) | {"devices": None}
    own["trainer"] = {k: v for k, v in own["trainer"].items() if k not in _OF_THE_MACHINE}
    if "method" in own and _names_another(given, own, "method"):  # whose options would not parse
        del own["method"]
    return filled(own, given)


def started_from(parent: PretrainConfig, given: Settings, default_optimizer: bool) -> Settings:
    """Return the settings of a new pretraining that starts from the weights of `parent`.

    `default_optimizer` says that a default recipe chose the parent's optimiser.
    """
    require(
        given.get("encoder") in (None, parent.encoder),
        f"--init_from brings its own encoder, {parent.encoder}. Leave --encoder out.",
    )
    names, earlier = list(_INHERITED), plain(parent)
    if given.get("data") is None:  # other files need not share it
        names += ["encoding"]
    if given.get("labeled") is None and (given.get("data") is None or parent.labeled):
        names += ["val", "test"]
    length = _LENGTH if all(given.get(name) is None for name in _LENGTH) else ()
    names += [*length]
    names += [name for name in ("method", "optimizer") if not _names_another(given, earlier, name)]
    names += ["train_layers"] * ("method" in names)
    own = {name: earlier[name] for name in names}
    own["seed"] = (parent.seed + 1) % 2**32  # or it would see the same views again
    own["views"] = inherited_views(parent, given)
    if "method" not in own or given.get("image_size") not in (None, parent.image_size):
        own["views"].pop("size", None)
    # The recipe was for its own method, and a learning rate that names no optimiser is AdamW's.
    asked = given.get("optimizer")
    asked = _without_nulls(asked) if isinstance(asked, Mapping) else {}
    unsuited = "method" not in own or asked.keys() & {"lr", "weight_decay"}
    if default_optimizer and unsuited and "name" not in asked:
        own.pop("optimizer", None)
    stated = {k: v for k, v in given.items() if v is not None or k not in (*_ALWAYS_SET, *length)}
    return merge(own, stated)


def inherited_views(parent: PretrainConfig, given: Settings) -> Settings:
    """Return a pretraining's view settings, without those that were only its defaults."""
    views, of_method = plain(parent.views), METHODS.get(parent.method["name"], Method).default_views
    usual = ViewsConfig(preset=parent.views.preset).filled(of_method).for_size(parent.image_size)
    own = {k: v for k, v in views.items() if k == "preset" or v != plain(getattr(usual, k))}
    if isinstance(given.get("views"), Mapping) and "preset" in given["views"]:
        own.pop("albumentations", None)
    return own


def changed_from_defaults(settings: Settings, schema: type) -> Settings:
    """Return the part of a whole config object that its author wrote."""
    defaults, changed = plain(schema()), {}
    for name, value in settings.items():
        usual = defaults[name]
        if value != usual and isinstance(value, Mapping) and name not in _NULL_IS_A_VALUE:
            changed[name] = {key: item for key, item in value.items() if item != usual[key]}
        elif value != usual:
            changed[name] = value
    return changed


def _without_nulls(settings: Mapping[str, object]) -> Settings:
    return {
        name: value for name, value in settings.items() if value is not None or name == "clip_norm"
    }


def _names_another(given: Settings, earlier: Settings, section: str) -> bool:
    """Return whether `given` names another method or optimiser than the earlier one."""
    asked, name = given.get(section), earlier[section].get("name")
    return isinstance(asked, Mapping) and asked.get("name", name) != name
