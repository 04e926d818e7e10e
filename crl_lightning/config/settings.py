"""Settings as users write them, in recipes, YAML files, flags and keywords, before any check."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from crl_lightning.errors import UserError, require
from crl_lightning.files import plain

Settings = dict[str, Any]
RECIPES = Path(__file__).parents[1] / "configs"
# What editors and web pages leave, and YAML refuses: Markdown's fences, and tabs or no-break
# spaces that indent a line or follow a key.
_PASTED = re.compile(rb"^```.*|(?:^ *|(?<=:))(?:\t|\xc2\xa0)(?:[\t ]|\xc2\xa0)*", re.MULTILINE)


def recipe_names() -> list[str]:
    """Return the names of the recipes that ship with the package."""
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_settings(config: Any) -> Settings:
    """Return the settings in a recipe, a YAML file, a config object or a dict, if one is given."""
    if not isinstance(config, str | os.PathLike):
        return merge(plain(config or {}))
    path = RECIPES / f"{config}.yaml" if config in recipe_names() else Path(config).expanduser()
    require(
        path.is_file(),
        f"{config} is neither a file nor a recipe. The recipes are {', '.join(recipe_names())}.",
    )
    try:
        settings = yaml.safe_load(_PASTED.sub(_as_spaces, path.read_bytes()))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path} must hold settings such as `epochs: 10`.")
    return merge(settings)


def _as_spaces(match: re.Match[bytes]) -> bytes:
    return b" " * len(match[0].decode(errors="replace").expandtabs(4))


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Return the layers as one, in which later ones win, setting by setting.

    `a.b: 1` stands for `a: {b: 1}`, and `method: NAME` for `method: {name: NAME}`.
    """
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
