"""From a user's settings to the data that a pretraining would see. `crl inspect` shares this."""

from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data import Corpus, load_corpus
from crl_lightning.data.catalog import Catalog
from crl_lightning.data.corpus import is_same_source
from crl_lightning.data.sources import Source
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT, class_path
from crl_lightning.methods import Method, method_class
from crl_lightning.networks.backbones import library_model
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.defaults import complete
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.run import OBJECT_CURE
from crl_lightning.workflows.settings import detach_datasets, merge, parse_settings, read_settings


@dataclass
class Request:
    """The checked `config`, and the objects that plain settings cannot hold."""

    config: PretrainConfig
    data: Source | Catalog
    labeled: Source | Catalog | None
    backbone: nn.Module | None
    pipeline: Any

    @classmethod
    def read(cls, config: Any, overrides: dict[str, Any]) -> "Request":
        """Check a recipe, file or config object, with the keywords that override it."""
        sources = detach_datasets(overrides)
        settings = merge(read_settings(config), plain(overrides))
        if settings.get("data") is None:
            require(
                config is None and settings.get("labeled") is None,
                "There are no images to pretrain on. Give --data.",
            )
            given = {name: value for name, value in settings.items() if name != "data"}
            settings = merge(read_settings("digits"), given)
        backbone = settings["encoder"] if isinstance(settings.get("encoder"), nn.Module) else None
        if backbone is not None:
            settings["encoder"] = OBJECT + class_path(type(backbone))
        else:
            require(
                not str(settings.get("encoder")).startswith(OBJECT),
                f"This run's encoder was a Python object. {OBJECT_CURE}",
            )
        views = settings.get("views")
        pipeline = views.pop("albumentations", None) if isinstance(views, dict) else None
        chosen = parse_settings(PretrainConfig, settings)
        if chosen.encoder:
            library_model(chosen.encoder)  # a misspelt name should not wait for a long scan
        data = sources.get("data", cast(str, chosen.data))
        return cls(chosen, data, sources.get("labeled", chosen.labeled), backbone, pipeline)

    @property
    def method_class(self) -> type[Method]:
        """The class of the method that is asked for."""
        return method_class(self.config.method["name"])

    @property
    def sources(self) -> list[Source | Catalog]:
        """The data and then, if it is another, the labelled source."""
        apart = self.labeled is not None and not is_same_source(self.data, self.labeled)
        return [self.data, cast(Source, self.labeled)] if apart else [self.data]

    def use(self, catalogs: list[Catalog]) -> None:
        """Take these in place of `sources`."""
        self.data, self.labeled = catalogs[0], None if self.labeled is None else catalogs[-1]

    def corpus(self) -> Corpus:
        """Read and split the data."""
        use_groups = self.method_class.datamodule_class.uses_groups
        seed = self.config.split_seed
        return load_corpus(self.data, self.labeled, use_groups=use_groups, split_seed=seed)

    def completed(self, corpus: Corpus, hardware: Hardware) -> PretrainConfig:
        """The config with the defaults for this data and this machine."""
        pipeline = None if self.pipeline is None else UserPipeline(self.pipeline)
        return complete(self.config, corpus, hardware, pipeline)
