"""Checking settings against a command's dataclass, and the parsers that do so."""

import argparse
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

from jsonargparse import ArgumentParser

from crl_lightning.augment import ViewsConfig
from crl_lightning.config.schema import (
    ENCODER_SETTINGS,
    PLUGINS,
    VIEW_SECTIONS,
    FinetuneConfig,
    FromRunConfig,
    PretrainConfig,
)
from crl_lightning.config.settings import Settings
from crl_lightning.errors import UserError, require
from crl_lightning.methods import METHODS, Method, method_class

DEFAULT_METHOD = "simclr"
_RUN_HELP = "A run's folder or checkpoint."


def method_name(settings: Settings) -> str | None:
    """Return the name of the method that the settings ask for, if they ask for one."""
    method = settings.get("method") or {}
    require(
        isinstance(method, Mapping), f"method is {method}; give a name such as {DEFAULT_METHOD}."
    )
    return str(method["name"]) if "name" in method else None


def build_parser(schema: type, method: type[Method], **options: Any) -> ArgumentParser:
    """Return a parser whose flags are the fields of `schema` and the arguments of `method`."""
    parser = ArgumentParser(exit_on_error=False, **options)
    parser.add_class_arguments(schema, skip={"method", "run", *PLUGINS}, as_group=False)
    if issubclass(schema, FromRunConfig):
        parser.add_argument("run", type=str, nargs="?", help=_RUN_HELP)
    if schema in (PretrainConfig, FinetuneConfig):
        for name in PLUGINS:
            about = f"Lightning {name}: each a class path, or a class_path with its init_args."
            parser.add_argument(f"--{name}", type=list[str | dict], default=[], help=about)
        about = f"{', '.join(METHODS)} or a class path; --method for short."
        parser.add_argument("--method.name", type=str, default=DEFAULT_METHOD, help=about)
        parser.add_class_arguments(method, "method", skip={"encoder", "optimizer"}, as_group=False)
    return parser


def function_parser(function: Callable[..., Any], **options: Any) -> ArgumentParser:
    """Return a parser whose flags are the arguments of `function`. Any runs come first."""
    description = (function.__doc__ or "").splitlines()[0]
    parser = ArgumentParser(exit_on_error=False, description=description, **options)
    parser.add_function_arguments(function, skip={"run", "runs", "encoder"}, as_group=False)
    parameters = inspect.signature(function).parameters
    if "settings" in parameters:  # it takes an encoder in place of a run
        others = {field.name for field in fields(FromRunConfig)} - {*ENCODER_SETTINGS}
        parser.add_class_arguments(FromRunConfig, skip={*others}, as_group=False)
    if "run" in parameters:
        parser.add_argument("run", nargs="?" if "settings" in parameters else None, help=_RUN_HELP)
    if "runs" in parameters:
        parser.add_argument("runs", nargs="+", help="The folders of runs or diagnoses.")
    return parser


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Turn a parser's error into a `UserError` of one line."""
    try:
        yield
    except argparse.ArgumentError as error:
        text = " ".join(str(error).split()).replace("Parser key", "Bad value for")
        raise UserError(f"{text.partition(' Source: ')[0]}. --help lists the settings.") from error


_cached_parser: Callable[..., ArgumentParser] = lru_cache(build_parser)


def parse_settings[C](schema: type[C], settings: Settings) -> C:
    """Return the config that the settings describe, or raise a `UserError` that names a bad one."""
    settings, method = dict(settings), method_name(settings) or DEFAULT_METHOD
    factories = {field.name: field.default_factory for field in fields(schema)}  # type: ignore[arg-type]
    unparsed: Settings = {}  # Python objects, which the parser would copy or refuse
    for name in [name for name in settings if callable(factories.get(name))]:
        if (value := settings.pop(name)) is None:  # a YAML heading with nothing under it
            continue
        if name in PLUGINS:
            unparsed[name] = value if isinstance(value, list) else [value]
            continue
        require(
            isinstance(value, Mapping),
            f"{name} is {value!r}, but holds settings: write {name}.NAME.",
        )
        settings[name] = dict(value)
    if schema is FinetuneConfig:  # its method may be that of a run that is not open yet
        unparsed["method"], method = settings.pop("method", {}), DEFAULT_METHOD
    sections = [name for name in VIEW_SECTIONS if name in settings and name in factories]
    pipelines = {name: settings[name].pop("albumentations", None) for name in sections}
    parser = _cached_parser(schema, method_class(method))
    with reporting_mistakes():
        parsed = parser.parse_object(settings)
    try:
        values = parser.instantiate(parsed).as_dict()
    except ValueError as error:  # the parser wraps what a constructor raises
        raise error.__cause__ if isinstance(error.__cause__, UserError) else error from None
    for name, pipeline in pipelines.items():
        values[name] = replace(values[name], albumentations=pipeline)
    return schema(**values | unparsed)


def parse_views(settings: Settings | None) -> ViewsConfig:
    """Return the config that one section of view settings describes."""
    return parse_settings(PretrainConfig, {"views": settings}).views
