"""From a user's settings to the data and the encoder that a pretraining starts with."""

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from torch import nn

from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data import Corpus, load_corpus
from crl_lightning.data.catalog import Catalog, Rules, open_catalogs, source_name
from crl_lightning.data.corpus import is_same_source
from crl_lightning.data.record import SplitRecord
from crl_lightning.data.sources import Source, is_path
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT, class_path
from crl_lightning.methods import Method, method_class
from crl_lightning.networks import Encoder, build_encoder
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.workflows import inheritance
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.defaults import complete, default_recipe
from crl_lightning.workflows.folder import settings_of_a_false_start
from crl_lightning.workflows.formats import is_pretraining
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.reading import refuse_idle_range, rules_for, with_held_out
from crl_lightning.workflows.recovery import is_finished, newest_whole
from crl_lightning.workflows.run import OBJECT_CURE, Run, describe_encoder
from crl_lightning.workflows.settings import detach_datasets, merge, parse_settings, read_settings


@dataclass
class Request:
    """The checked `config`, and the objects that plain settings cannot hold.

    `earlier` is this run as it was last saved; without one, `parent` is the run of `init_from`.
    With neither, `stated` holds the settings as they were given. `default_optimizer` says that the
    optimiser is a default recipe's, which the user never named.
    """

    config: PretrainConfig
    data: Source | Catalog
    labeled: Source | Catalog | None
    backbone: nn.Module | None
    pipeline: Any
    earlier: Run | None
    parent: Run | None
    stated: dict[str, Any] | None = None
    default_optimizer: bool = False

    @classmethod
    def read(cls, config: Any, overrides: dict[str, Any], resuming: bool = False) -> Request:
        """Check a recipe, file or config object, with the keywords that override it."""
        sources = detach_datasets(overrides)
        written = read_settings(config)
        if isinstance(config, PretrainConfig):  # its defaults must not override a run's settings
            written = inheritance.changed_from_defaults(written)
        settings = merge(written, plain(overrides))
        backbone = settings["encoder"] if isinstance(settings.get("encoder"), nn.Module) else None
        if backbone is not None:
            settings["encoder"] = OBJECT + class_path(type(backbone))
        out, start, parent = settings.get("out"), settings.get("init_from"), None
        unnamed_optimizer = False
        earlier = newest_whole(out) if resuming and out and isinstance(out, str) else None
        if start is not None:
            require(start and isinstance(start, str), "Give --init_from a run or a checkpoint.")
            settings["init_from"] = os.fspath(Run(start))
        if earlier is not None:
            stored = earlier.checkpoint["config"]
            if not is_pretraining(stored):
                inheritance.refuse_other_settings(earlier.path, stored, {"labeled": None})
            if start and _is_the_parent(Run(start), earlier):
                settings["init_from"] = stored["init_from"]
            settings = merge(*inheritance.resumed(stored, settings))
            unnamed_optimizer = earlier.checkpoint.get("default_optimizer", False)
        elif start is not None:
            parent = Run(start)
            spec, before = parent.checkpoint["encoder"], parent.pretraining["config"]
            before = before | {name: spec[name] for name in ("image_size", "stem")}
            own, given = inheritance.started_from(before, settings)
            if parent.pretraining.get("default_optimizer"):
                unnamed_optimizer = inheritance.settle_default_optimizer(own, given)
            settings = merge(own, given)
            require(settings["data"], "There are no images to pretrain on. Give --data.")
        else:
            unnamed = resuming and isinstance(out, str) and settings.get("data") is None
            if unnamed and (begun := settings_of_a_false_start(str(out), "labeled")):
                again = merge(*inheritance.resumed(begun, written))
                return cls.read(again, overrides | sources | {"data": begun["data"]}, resuming)
            settings = _for_a_new_run(settings, config is None, backbone)
        views = settings.get("views")
        pipeline = views.pop("albumentations", None) if isinstance(views, dict) else None
        chosen = parse_settings(PretrainConfig, settings)
        data, labeled = sources.get("data", chosen.data), sources.get("labeled", chosen.labeled)
        if labeled is None:
            data = with_held_out(cast(Source, data), chosen, sources)
        else:
            same, labeled = (
                is_same_source(cast(Source, data), labeled),
                with_held_out(labeled, chosen, sources),
            )
            data = labeled if same else data
        request = cls(chosen, cast(Source, data), labeled, backbone, pipeline, earlier, parent)
        request.default_optimizer = unnamed_optimizer
        request.stated = settings if earlier is None and parent is None else None
        # Neither a contradiction nor a misspelt name should wait for a long scan.
        if earlier is not None:
            asked = plain(chosen)
            asked["views"]["albumentations"] = pipeline and plain(request.user_pipeline.as_dict())
            inheritance.refuse_other_settings(earlier.path, stored, asked)
        elif chosen.encoder:
            library_model(chosen.encoder)
        return request

    @property
    def method_class(self) -> type[Method]:
        """The class of the method that is asked for."""
        return method_class(self.config.method["name"])

    @cached_property
    def user_pipeline(self) -> UserPipeline:
        """The albumentations pipeline, which must have been given."""
        return UserPipeline(self.pipeline)

    @property
    def sources(self) -> list[Source | Catalog]:
        """The data and then, if it is another, the labelled source."""
        apart = self.labeled is not None and not is_same_source(self.data, self.labeled)
        return [self.data, cast(Source, self.labeled)] if apart else [self.data]

    def use(self, catalogs: list[Catalog]) -> None:
        """Take these in place of `sources`."""
        self.data, self.labeled = catalogs[0], None if self.labeled is None else catalogs[-1]

    @property
    def ancestry(self) -> dict[str, Any] | None:
        """What the run keeps of the one it started from, so that it resumes without that one."""
        if self.parent is not None:
            return self.parent.as_parent
        return self.earlier.checkpoint.get("ancestry") if self.earlier else None

    @property
    def finished_without_data(self) -> bool:
        """Whether the run is finished, and its data is no longer there to be compared."""
        if self.earlier is None or not is_finished(self.earlier) or self.backbone is not None:
            return False
        stored = self.earlier.checkpoint["config"]
        names = [source_name(source) for source in self.sources if is_path(source)]
        gone = [name for name in names if not os.path.exists(name)]
        return bool(gone) and set(names) <= {stored["data"], stored["labeled"]}

    @property
    def inherited(self) -> SplitRecord | None:
        """The split of the run that it started from."""
        return (
            SplitRecord.from_state_dict(ancestry["split"]) if (ancestry := self.ancestry) else None
        )

    @property
    def rules(self) -> Rules:
        """How its sources are read."""
        return rules_for(self.config, self.inherited, self.earlier)

    def corpus(self) -> Corpus:
        """Read and split the data."""
        if self.earlier and self.earlier.knew_copies_by_bytes:
            self.use([each.by_bytes() for each in open_catalogs(self.sources, self.rules)])
        corpus = load_corpus(
            self.data,
            self.labeled,
            use_groups=self.method_class.datamodule_class.uses_groups,
            split_seed=self.config.split_seed,
            inherited=self.inherited,
            resumed=self.earlier.split if self.earlier else None,
            earlier_data=self.parent.unsearched_data() if self.parent else (),
            rules=self.rules,
        )
        refuse_idle_range(self.config, corpus.data, corpus.labeled)
        require(
            corpus.has_labels or not (self.config.val or self.config.test),
            "--val and --test need labelled training data too. Give --labeled.",
        )
        return corpus

    def completed(self, corpus: Corpus, hardware: Hardware) -> PretrainConfig:
        """The config with the defaults for this data and this machine."""
        pipeline = None if self.pipeline is None else self.user_pipeline
        usual = complete(self.config, corpus, hardware, pipeline)
        recipe = default_recipe(self.config, usual, len(corpus.pretrain_rows), hardware)
        if self.stated is None or not recipe:
            return usual
        self.default_optimizer = True
        config = parse_settings(PretrainConfig, merge(*inheritance.filled(recipe, self.stated)))
        return complete(config, corpus, hardware, pipeline)

    def encoder(self, chosen: PretrainConfig, corpus: Corpus) -> tuple[Encoder, dict[str, Any]]:
        """The encoder before this run's first step, and the checkpoint's entry for it."""
        name, args = cast(str, chosen.encoder), chosen.encoder_args
        size = cast(int, chosen.image_size)
        # A module that is given again must show that it has the weights which the run began with.
        if self.earlier and (self.backbone is None or chosen.init_from):
            return self.earlier.start(self.backbone), self.earlier.checkpoint["encoder"]
        if self.parent is not None:
            return self.parent.continued(self.backbone, size, chosen.stem, args)
        if self.backbone is not None:
            encoder = Encoder(copy.deepcopy(self.backbone), size).train()
        else:
            encoder = build_encoder(name, size, chosen.stem, args, corpus.training_texts)
            if not is_pretrained(name) and not is_class_path(name):
                self.method_class.initialize(encoder)
        return encoder, describe_encoder(encoder, name, chosen.stem, args)


def _is_the_parent(run: Run, child: Run) -> bool:
    """Whether `run` is the one that `child` started from, in another place."""
    ancestry, place = child.checkpoint.get("ancestry"), child.checkpoint["config"].get("init_from")
    moved = os.fspath(run) != place and run.checkpoint_path.exists()
    return bool(ancestry and moved and run.origin == ancestry["origin"])


def _for_a_new_run(
    settings: dict[str, Any], bare: bool, backbone: nn.Module | None
) -> dict[str, Any]:
    require(
        backbone is not None or not str(settings.get("encoder")).startswith(OBJECT),
        f"This run's encoder was a Python object. {OBJECT_CURE}",
    )
    if settings.get("data") is not None:
        return settings
    require(
        bare and settings.get("labeled") is None, "There are no images to pretrain on. Give --data."
    )
    return merge(read_settings("digits"), {k: v for k, v in settings.items() if k != "data"})
