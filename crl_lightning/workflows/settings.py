"""From recipes, YAML files, flags and keywords to a checked config."""

import argparse
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser

from crl_lightning.data.catalog import source_name
from crl_lightning.data.sources import Source, is_path
from crl_lightning.errors import UserError, require
from crl_lightning.files import plain
from crl_lightning.methods import METHODS, Method, method_class, usual_method
from crl_lightning.networks import Encoder
from crl_lightning.workflows.config import FinetuneConfig, FromRunConfig, PretrainConfig
from crl_lightning.workflows.run import Run, misfit

Settings = dict[str, Any]
RECIPES = Path(__file__).parents[1] / "configs"
DEFAULT_METHOD = "simclr"


def recipe_names() -> list[str]:
    """The recipes that ship with the package."""
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_settings(config: Any) -> Settings:
    """The settings in a recipe, a YAML file, a config object or a dict; none for None."""
    if not isinstance(config, str | os.PathLike):
        return merge(plain(config or {}))
    path = RECIPES / f"{config}.yaml" if config in recipe_names() else Path(config).expanduser()
    require(
        path.is_file(),
        f"{config} is neither a file nor a recipe. The recipes are {', '.join(recipe_names())}.",
    )
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path} must hold settings such as `epochs: 10`.")
    return merge(settings)


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, setting by setting. `a.b: 1` is `a: {b: 1}`; a method may be a name."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            section, dot, rest = str(key).partition(".")
            if dot:
                value = {rest: value}
            elif section == "method" and isinstance(value, str):
                value = {"name": value}
            if isinstance(value, Mapping) and isinstance(merged.get(section), Mapping):
                value = {**merged[section], **value}
            merged[section] = value
    return merged


def method_name(settings: Settings, inherited: bool = False) -> str:
    """The method that `settings` ask for; if `inherited`, else that of a run which they name."""
    method = settings.get("method") or {}
    require(
        isinstance(method, Mapping), f"method is {method}; give a name such as {DEFAULT_METHOD}."
    )
    if inherited and "name" not in method:
        for key in (key for key in ("out", "init_from", "run") if settings.get(key)):
            with suppress(UserError):  # the command itself will say what is wrong
                run = Run(str(settings[key]))
                own = run.pretraining["config"]["method"] if key == "init_from" else run.method[0]
                return str(own["name"])
    return str(method.get("name", DEFAULT_METHOD))


def build_parser(schema: type, method: str, **options: Any) -> ArgumentParser:
    """A parser whose flags are the fields of `schema` and the method's constructor arguments."""
    parser = ArgumentParser(exit_on_error=False, **options)
    parser.add_class_arguments(schema, skip={"method", "run"}, as_group=False)
    if issubclass(schema, FromRunConfig):
        parser.add_argument("run", type=str, nargs="?", help="A run's folder or checkpoint.")
    if schema in (PretrainConfig, FinetuneConfig):
        parser.add_argument(
            "--method.name",
            type=str,
            default=method,
            help=f"{', '.join(METHODS)} or a class path; --method for short.",
        )
        parser.add_class_arguments(
            method_class(method), "method", skip={"encoder", "optimizer"}, as_group=False
        )
    return parser


def function_parser(function: Callable[..., Any], **options: Any) -> ArgumentParser:
    """A parser whose flags are the arguments of `function`. Its runs, if any, come first."""
    description = (function.__doc__ or "").splitlines()[0]
    parser = ArgumentParser(exit_on_error=False, description=description, **options)
    parser.add_function_arguments(function, skip={"run", "runs", "encoder"}, as_group=False)
    if "run" in inspect.signature(function).parameters:
        parser.add_argument("run", help="A run's folder or checkpoint.")
    if "runs" in inspect.signature(function).parameters:
        parser.add_argument("runs", nargs="+", help="The folders of runs or diagnoses.")
    return parser


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Turn the parser's complaint into one line."""
    try:
        yield
    except argparse.ArgumentError as error:
        text = " ".join(str(error).split()).replace("Parser key", "Bad value for")
        raise UserError(f"{text.partition(' Source: ')[0]}. --help lists the settings.") from error


def parse_settings[C](schema: type[C], settings: Settings) -> C:
    """Check `settings` against `schema` and build it."""
    assert is_dataclass(schema)
    settings = dict(settings)
    for section in (field.name for field in fields(schema) if callable(field.default_factory)):
        if settings.get(section) is None:  # a YAML heading with nothing under it
            settings.pop(section, None)
        else:
            require(
                isinstance(settings[section], Mapping),
                f"{section} is {settings[section]!r}, but holds settings: write {section}.NAME.",
            )
    parser = build_parser(schema, method_name(settings))
    with reporting_mistakes():
        parsed = parser.parse_object(settings)
    try:
        return schema(**parser.instantiate(parsed).as_dict())
    except ValueError as error:  # the parser wraps what a constructor raises
        raise error.__cause__ if isinstance(error.__cause__, UserError) else error from None


def detach_datasets(overrides: Settings) -> dict[str, Source]:
    """Take out the data that was given as Python objects, and leave its names in its place."""
    names = "data", "labeled", "unlabeled", "val", "test"
    given = {key: overrides[key] for key in names if overrides.get(key) is not None}
    datasets = {key: source for key, source in given.items() if not is_path(source)}
    overrides |= {key: source_name(source) for key, source in datasets.items()}
    return datasets


def command_settings[R: FromRunConfig](
    schema: type[R], run: Any, config: Any, overrides: Settings
) -> R:
    """The checked config of a command whose first argument is a run."""
    given = {} if run is None else {"run": run}
    return parse_settings(schema, merge(read_settings(config), plain(overrides | given)))


def source_run(config: FromRunConfig) -> Run:
    """The run that `config` names, whose path it then holds in full."""
    if not config.run:
        raise UserError("No run was given. Name the --out folder of an earlier run first.")
    source = Run(config.run)
    config.run = os.fspath(source)
    return source


def build_method(config: PretrainConfig | FinetuneConfig, encoder: Encoder) -> Method:
    """The method that `config` names, around `encoder`."""
    options = dict(config.method)
    return method_class(options.pop("name")).build(encoder, config.optimizer, **options)


def take_head(method: Method, parent: Run) -> bool:
    """Load the parent's weights outside the encoder, if they fit."""
    own = method.encoder.state_dict(prefix="encoder.")
    weights = parent.method[1] | own
    shapes = [
        {k: getattr(v, "shape", None) for k, v in w.items()} for w in (weights, method.state_dict())
    ]
    if fits := shapes[0] == shapes[1]:
        method.load_state_dict(weights)
    return fits


def restore_method(source: Run, encoder: Encoder) -> tuple[Method, PretrainConfig]:
    """The method that trained `source`'s `encoder`, in eval mode, and its settings."""
    stored = source.pretraining
    config = parse_settings(PretrainConfig, stored["config"])
    if stored["state_dict"] is None:  # no head was trained with these weights
        config.method = {"name": usual_method(encoder), "output_dim": None}
    method = build_method(config, encoder)
    try:
        method.load_state_dict((stored["state_dict"] or {}) | encoder.state_dict(prefix="encoder."))
    except RuntimeError as error:
        raise UserError(
            f"The weights of {source.path} do not fit {config.method['name']}: "
            f"{misfit(error)}\nRestore the class as it was in training."
        ) from error
    return method.eval(), config
