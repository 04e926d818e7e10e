"""The user's own Lightning callbacks and loggers, given as objects or by class path."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from crl_lightning.config.schema import FinetuneConfig, PretrainConfig
from crl_lightning.errors import UserError, brief, require
from crl_lightning.imports import OBJECT, import_class


class Plugins(NamedTuple):
    """The objects that join the run's own callbacks and loggers."""

    callbacks: Sequence[pl.Callback] = ()
    loggers: Sequence[Logger] = ()


def build_plugins(config: PretrainConfig | FinetuneConfig, finished: bool) -> Plugins:
    """Return the config's callbacks and loggers, building those that it names by class path."""
    if finished:  # it only prints its results again
        return Plugins()
    return Plugins(
        [_build(entry, pl.Callback, "callbacks") for entry in config.callbacks],
        [_build(entry, Logger, "loggers") for entry in config.loggers],
    )


def _build[T](entry: object, base: type[T], flag: str) -> T:
    if isinstance(entry, base):
        return entry
    spec: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"class_path": entry}
    path, arguments = spec.get("class_path"), spec.get("init_args") or {}
    if not isinstance(path, str) or spec.keys() - {"class_path", "init_args"}:
        raise UserError(
            f"Each of {flag} must be a Lightning {base.__name__}, its class path, or a class_path "
            "with init_args."
        )
    require(
        not path.startswith(OBJECT),
        f"This run had a Python object among its {flag}, {path.removeprefix(OBJECT)}. Pass it "
        f"again in the Python API, or give --{flag} [] to go on without.",
    )
    plugin = import_class(path, base)
    try:
        return plugin(**arguments)
    except Exception as error:  # a constructor of the user's may raise anything
        raise UserError(f"Cannot build {path}: {brief(error)}. Check its init_args.") from error
