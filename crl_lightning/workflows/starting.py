"""From a user's settings to the encoder and the labels of a probe or a fine-tuning."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, cast

import numpy as np
from torch import nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data import Corpus, SupervisedDataModule, load_corpus
from crl_lightning.data.batch_size import default_batch_size
from crl_lightning.data.catalog import Catalog, open_catalog
from crl_lightning.data.record import Role, SplitRecord
from crl_lightning.data.sources import Source
from crl_lightning.data.supervised import COLORS_KEPT, with_labels
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT, class_path
from crl_lightning.networks import Encoder
from crl_lightning.networks.backbones import library_model
from crl_lightning.workflows import inheritance
from crl_lightning.workflows.config import FinetuneConfig, Precision, SupervisedConfig
from crl_lightning.workflows.defaults import affordable_epochs
from crl_lightning.workflows.folder import settings_of_a_false_start
from crl_lightning.workflows.foreign import reinitialized, run_of_encoder
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.reading import (
    refuse_idle_range,
    rules_for,
    take_labeled_data,
    with_held_out,
)
from crl_lightning.workflows.recovery import newest_whole
from crl_lightning.workflows.run import OBJECT_CURE, Run
from crl_lightning.workflows.settings import (
    Settings,
    detach_datasets,
    merge,
    method_name,
    parse_settings,
    read_settings,
    source_run,
)

_FEWEST_STEPS = 200


@dataclass
class Start[C: SupervisedConfig]:
    """The checked `config`, the settings that were `given`, and what those cannot hold.

    `earlier` is this run as it was last saved, if it is one that trains. It needs no other run,
    so `source` is then opened only where it is named again, to see that it is still the same.
    """

    config: C
    given: Settings
    flags: Settings  # the part of `given` that came from no file
    data: Source | Catalog | None
    backbone: nn.Module | None
    earlier: Run | None
    source: Run | None = None
    objects: dict[str, Source] = field(default_factory=dict)  # the data that has no path

    @classmethod
    def read(
        cls, schema: type[C], run: Any, config: Any, encoder: Any, overrides: Settings
    ) -> Start[C]:
        """Check a command's arguments."""
        datasets, written = detach_datasets(overrides), read_settings(config)
        if isinstance(config, schema):  # its defaults must not override a run's settings
            written = inheritance.changed_from_defaults(written, schema)
        backbone = encoder if isinstance(encoder, nn.Module) else None
        named = {"run": run, "encoder": None if backbone is not None else encoder}
        given = merge(written, plain(overrides | {k: v for k, v in named.items() if v is not None}))
        for name in ("weights", "embeddings"):
            if isinstance(given.get(name), str):
                given[name] = os.path.abspath(os.path.expanduser(given[name]))
        out, settings = given.get("out"), given
        earlier = newest_whole(out) if out and isinstance(out, str) else None
        if earlier is not None:
            stored = earlier.checkpoint
            same = f"{stored['command'].title()}Config" == schema.__name__
            require(same, f"{earlier.path} holds a different run. Choose another --out.")
            if inheritance.trains(stored["config"]):
                settings = merge(*inheritance.resumed(stored["config"], given))
            else:
                earlier = None
        elif isinstance(out, str) and not given.keys() & {"run", "encoder", "embeddings"}:
            begun = settings_of_a_false_start(out, fields(schema)[-1].name)
            given = settings = merge(*inheritance.resumed(begun, given)) if begun else given
        if backbone is not None and not settings.get("run"):
            settings = settings | {"encoder": OBJECT + class_path(type(backbone))}
        chosen = _parse(schema, settings)
        return cls(
            chosen, given, overrides, datasets.get("data"), backbone, earlier, None, datasets
        )

    @property
    def base(self) -> Run:
        """The run that has the encoder."""
        return cast(Run, self.source or self.earlier)

    def catalog_of(self, source: Source | Catalog, inherited: SplitRecord | None) -> Catalog:
        """Read a source, by the rules that this run began with, or by `inherited` ones."""
        return open_catalog(source, rules=rules_for(self.config, inherited, self.earlier))

    def open(self, hardware: Hardware, reinitialize: bool = False) -> Corpus:
        """Find the encoder, and read and split the data."""
        config, given = self.config, self.given
        require(
            bool(config.run) != bool(config.encoder) and not (config.run and config.weights),
            "Give either the --out folder of an earlier run, or --encoder and any --weights.",
        )
        require(
            self.backbone is not None or not str(config.encoder).startswith(OBJECT) or self.earlier,
            f"This run's encoder was a Python object. {OBJECT_CURE}",
        )
        place = given.get("run") or given.get("weights")
        again = os.path.exists(Run(place).checkpoint_path) if place else self.backbone is not None
        wanted = self.earlier is None or (again and bool(place or config.encoder))
        if config.run and wanted:
            self.source = source_run(config)
            if not config.data:
                take_labeled_data(config, self.source)
            self.source.encoders(self.backbone)  # its mistakes should not wait for a long scan
        elif wanted:
            library_model(str(config.encoder))
        require(config.data is not None, "There are no labelled images. Give --data.")
        foreign = config.encoder and wanted
        inherited = None if foreign else SplitRecord.from_state_dict(self.ancestry["split"])
        source = cast(str, config.data) if self.data is None else self.data
        self.data = catalog = self.catalog_of(
            with_held_out(source, config, self.objects), inherited
        )
        config.data = catalog.name
        if not getattr(config, "unlabeled", None):
            refuse_idle_range(config, catalog)
        corpus = load_corpus(
            catalog,
            catalog,
            split_seed=config.split_seed,
            inherited=inherited,
            resumed=self.earlier.split if self.earlier else None,
            earlier_data=()
            if foreign
            else (self.earlier or self.base).unsearched_data(catalog.name),
        )
        if foreign:
            size = catalog.inputs.usual_size(
                str(config.encoder), hardware.accelerator, config.image_size
            )
            rows = corpus.pretrain_rows
            if inheritance.trains(plain(config)):  # a solved probe does refit on monitoring rows
                rows = np.intersect1d(rows, corpus.rows(Role.TRAIN))
            texts = replace(corpus, pretrain_rows=rows).training_texts
            self.source = run_of_encoder(config, self.backbone, size, texts, self.earlier)
        if reinitialize and self.source:
            self.source = reinitialized(self.source, config)
        return corpus

    @property
    def ancestry(self) -> dict[str, Any]:
        """What the run keeps of the one it started from."""
        return self.source.as_parent if self.source else self.base.checkpoint["ancestry"]

    def stored(self, encoder: dict[str, Any]) -> dict[str, Any]:
        """The entries of this run's checkpoints. A source that has trained on is another input."""
        source, ancestry = self.source, self.ancestry
        return {
            "encoder": encoder,
            "pretraining": source.pretraining if source else self.base.checkpoint["pretraining"],
            "ancestry": ancestry,
            "fingerprint": f"/{ancestry['origin']}",
        }

    def datamodule(
        self,
        corpus: Corpus,
        encoder: Encoder,
        hardware: Hardware,
        epochs: int,
        fraction: float = 1.0,
        build: Callable[..., SupervisedDataModule] = SupervisedDataModule,
    ) -> SupervisedDataModule:
        """The training data. `config` then has its batch, length, views and precision filled in.

        Unless the user says, training takes so many `epochs`, within limits.
        """
        config, images = self.config, len(with_labels(corpus, fraction).pretrain_rows)
        config.batch_size = config.batch_size or default_batch_size(
            images, hardware.ranks, corpus.labeled.inputs.largest_batch, hardware.accelerator
        )
        if config.epochs is None and config.max_steps is None:
            enough = math.ceil(_FEWEST_STEPS / max(1, images // config.batch_size))
            config.epochs = max(affordable_epochs(epochs, images, hardware.accelerator), enough)
        config.trainer = replace(config.trainer, precision=cast(Precision, hardware.precision))
        views = self.views("views", encoder.image_size, forced=COLORS_KEPT)
        encoder.check_view_size(views.size)
        return build(
            corpus,
            form=encoder.form,
            label_fraction=fraction,
            views=views,
            batch_size=config.batch_size,
            seed=config.seed,
            workers=config.trainer.workers,
            preload=config.trainer.cache,
            ranks=hardware.ranks,
            accelerator=hardware.accelerator,
        )

    def views(
        self, section: str, size: int | None, forced: Settings, usual: Settings | None = None
    ) -> ViewsConfig:
        """Complete that section of `config`: from the pretraining's, and the user's `views`.

        Unless the user says, `forced` settings replace those, and `usual` ones fill what is open.
        """
        config, given = self.config, self.given
        if self.earlier is None:
            own = inheritance.views_after(self.base.pretraining["config"], given)
            own |= {"size": None} | forced  # a classifier is used at the size that it learnt on
            for stated in (given.get("views"), given.get(section)):
                _parse(type(config), {"views": stated}).views.check_for(size)
            layers = own, given.get("views") or {}, given.get(section) or {}
            chosen = _parse(type(config), merge(*({"views": layer} for layer in layers))).views
        else:
            chosen = getattr(config, section)
        views = chosen.filled(usual or {}).for_size(size)
        pipeline = views.albumentations and plain(UserPipeline(views.albumentations).as_dict())
        setattr(config, section, replace(views, albumentations=pipeline))
        return views


def _parse[C: SupervisedConfig](schema: type[C], settings: Settings) -> C:
    """`parse_settings`, past which pipelines travel as they are.

    So does a fine-tuning's method, which may be that of a run that is not yet open.
    """
    sections = [n for n in ("views", "unlabeled_views") if isinstance(settings.get(n), dict)]
    parsed = settings | {name: settings[name] | {"albumentations": None} for name in sections}
    if issubclass(schema, FinetuneConfig):
        method_name(settings)
        parsed["method"] = None
    config = parse_settings(schema, parsed)
    for name in sections:
        getattr(config, name).albumentations = settings[name].get("albumentations")
    if isinstance(config, FinetuneConfig):
        config.method = dict(settings.get("method") or {})
    return config
