"""Users' classes, named by their import path."""

import importlib
import pkgutil
from keyword import iskeyword
from typing import Any

from crl_lightning.errors import UserError

OBJECT = "object:"  # in a config, before the class path of something given as a Python object


def class_path(cls: type) -> str:
    """Return the dotted name that `import_class` resolves to `cls`."""
    return f"{cls.__module__}.{cls.__qualname__}"


def object_name(value: object) -> str:
    """Return the name that a config holds in place of a Python object."""
    return OBJECT + class_path(type(value))


def import_class[T](path: str, base: type[T]) -> type[T]:
    """Import `package.module.Class`. Anything but a subclass of `base` is refused, never called."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {path}: {error}. Install its package or add its folder to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{path} is not a subclass of {class_path(base)}. Name a class that is.")
    return found


def import_extra(module: str) -> Any:
    """Import a library of the `text` extra, or tell the user how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"Text and hf: models need {module}. In the project's folder, run: "
            'pip install ".[text]"'
        ) from error


def call_code(function: str, /, *values: object, **options: object) -> str:
    """Return the source of a call to `function`, with every argument as a literal."""
    named = [
        f"{name}={value!r}"
        if name.isidentifier() and not iskeyword(name)
        else f"**{ ({name: value})!r}"
        for name, value in options.items()
    ]
    return f"{function}({', '.join([*map(repr, values), *named])})"
