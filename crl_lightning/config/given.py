"""What the user gave to a command."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from crl_lightning.config.inheritance import changed_from_defaults
from crl_lightning.config.schema import PLUGINS, SOURCES, PretrainConfig
from crl_lightning.config.settings import Settings, merge, read_settings
from crl_lightning.data.indexing.data_index import DataIndex, source_name
from crl_lightning.data.sources import Source, is_path
from crl_lightning.data.sources.parts import Parts
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import object_name
from crl_lightning.reporting.record import flat_settings


@dataclass(frozen=True)
class Given[C]:
    """The user's own settings for a config of the class `schema`, with every path in full.

    Attributes:
        settings: Those of the recipe or file, overridden by the flags or keywords.
        flags: The dotted names of the settings that were given as flags or keywords.
        datasets: The sources that were given as Python objects, by the name of their setting.
        module: The encoder, if it was given as a Python object.
    """

    schema: type[C]
    settings: Settings
    flags: frozenset[str]
    datasets: Mapping[str, Source | DataIndex]
    module: nn.Module | None

    @classmethod
    def read(cls, schema: type[C], config: Any, flags: Settings, **named: Any) -> Given[C]:
        """Read a recipe, a file or a config object, and the keywords that override it.

        The `named` keywords count only if they are not None.
        """
        flags = flags | {name: value for name, value in named.items() if value is not None}
        sources = {name: flags[name] for name in SOURCES if flags.get(name) is not None}
        datasets = {name: source for name, source in sources.items() if not is_path(source)}
        written = read_settings(config)
        if isinstance(config, schema):  # its defaults must not override a stored run's settings
            written = changed_from_defaults(written, schema)
        keywords = merge(plain(flags | {name: source_name(sources[name]) for name in sources}))
        settings = merge(written, keywords)
        for name in PLUGINS:  # as they are, since `plain` takes apart one that is a dataclass
            if plugins := flags.get(name, getattr(config, name, None)):
                settings[name] = list(plugins) if isinstance(plugins, tuple) else plugins
        for name, value in settings.items():
            if name in SOURCES and isinstance(value, str):
                settings[name] = source_name(value)
            elif name in ("weights", "embeddings") and value and isinstance(value, str):
                settings[name] = os.path.abspath(os.path.expanduser(value))
        for section in (settings, settings.get("method")):
            if isinstance(section, dict) and isinstance(teacher := section.get("teacher"), str):
                path = os.path.abspath(os.path.expanduser(teacher))
                section["teacher"] = path if teacher and os.path.exists(path) else teacher
        module = settings.pop("encoder") if isinstance(settings.get("encoder"), nn.Module) else None
        if module is not None and schema is PretrainConfig:
            settings["encoder"] = object_name(module)
        return cls(schema, settings, frozenset(flat_settings(keywords)), datasets, module)

    def value(self, name: str) -> Any:
        """Return the unchecked value of a setting by its dotted name, or None if it is open."""
        return flat_settings(self.settings).get(name)

    def source(self, config: C, name: str = "data") -> Any:
        """Return the source that a setting of `config` stands for: a path, a Dataset or None."""
        return self.datasets.get(name, getattr(config, name))

    def source_with_splits(self, config: C, name: str = "data") -> Any:
        """Return that source together with any `--val` and `--test`."""
        base, val, test = (self.source(config, each) for each in (name, "val", "test"))
        alone = isinstance(base, DataIndex) or (val is None and test is None)
        return base if alone else Parts(base, val, test)

    def refuse_ignored_flags(self, ignored: Mapping[str, str]) -> None:
        """Refuse the flags among these settings, which have no effect for the reasons given.

        The others come from a recipe, a file or an earlier run, which may serve other jobs too.
        """
        for name, reason in ignored.items():
            require(name not in self.flags, f"--{name} {reason}. Leave it out.")
