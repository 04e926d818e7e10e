"""From what the user gave to the config that a command runs with.

In order of precedence, a setting comes from:

1. a flag or a keyword;
2. the `--config` file or recipe;
3. the stored run: its own checkpoint on a resume, or else the run that it starts from;
4. for a new pretraining, the default recipe that suits the job, if one does;
5. the defaults for the data, the encoder and the hardware.

These functions return new configs, and change none.
"""

import math
from dataclasses import replace
from typing import NamedTuple, cast

from crl_lightning.augment import ViewsConfig
from crl_lightning.config import inheritance
from crl_lightning.config.defaults import affordable_epochs, default_recipe, with_defaults
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.parsing import parse_settings, parse_views
from crl_lightning.config.schema import (
    FinetuneConfig,
    FromRunConfig,
    PretrainConfig,
    RunConfig,
    SupervisedConfig,
)
from crl_lightning.config.settings import Settings, merge
from crl_lightning.data import Corpus
from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.modules.supervised import COLORS_KEPT, with_labels
from crl_lightning.data.sampling.batch_size import default_batch_size
from crl_lightning.imports import object_name
from crl_lightning.networks import Encoder

_FEWEST_STEPS = 200
_TAUGHT_EPOCHS, _TAUGHT_ON_CPU, _TAUGHT_BATCH_ON_CPU = 20, 50_000, 64


class Stored(NamedTuple):
    """The config of a stored run, which a command `resumes` or else starts from.

    `default_optimizer` says that a default recipe chose its optimiser, which the user never named.
    """

    config: RunConfig
    resumes: bool
    default_optimizer: bool = False


def requested_config[C](given: Given[C], stored: Stored | None = None) -> C:
    """Return the config as far as it is known before the data is read. The rest is null."""
    settings = given.settings
    if stored and stored.resumes:
        settings = inheritance.resumed(stored.config, settings)
    elif stored:
        parent = cast(PretrainConfig, stored.config)
        settings = inheritance.started_from(parent, settings, stored.default_optimizer)
    if issubclass(given.schema, FromRunConfig) and given.module is not None:
        settings = settings | (
            {} if settings.get("run") else {"encoder": object_name(given.module)}
        )
    return parse_settings(given.schema, settings)


def resolve_config(
    given: Given[PretrainConfig], stored: Stored | None, corpus: Corpus, hardware: Hardware
) -> PretrainConfig:
    """Return a pretraining's config. The batch size and the learning rate wait for the encoder."""
    asked = requested_config(given, stored)
    usual = with_defaults(asked, corpus, hardware)
    if stored or not (recipe := default_recipe(asked, usual, len(corpus.pretrain_rows), hardware)):
        return usual
    with_recipe = parse_settings(PretrainConfig, inheritance.filled(recipe, given.settings))
    return with_defaults(with_recipe, corpus, hardware)


def resolve_supervised[C: SupervisedConfig](
    config: C, corpus: Corpus, hardware: Hardware, epochs: int, label_fraction: float = 1.0
) -> C:
    """Return the config with its batch size, length and precision. It aims at so many `epochs`."""
    images = len(with_labels(corpus, label_fraction).pretrain_rows)
    batch_size = config.batch_size or default_batch_size(
        images, hardware.ranks, corpus.labeled.inputs.largest_batch, hardware.accelerator
    )
    if config.epochs is None and config.max_steps is None:
        enough = math.ceil(_FEWEST_STEPS / max(1, images // batch_size))
        affordable = affordable_epochs(epochs, images, hardware.accelerator)
        config = replace(config, epochs=max(affordable, enough))
    return replace(config, batch_size=batch_size, trainer=hardware.recorded_in(config.trainer))


def resolve_teaching(config: FinetuneConfig, unlabeled: int, hardware: Hardware) -> FinetuneConfig:
    """Return the config with the batch and the length that suit so many `unlabeled` inputs."""
    on_cpu, rule = hardware.accelerator == "cpu", config.regularization
    largest = _TAUGHT_BATCH_ON_CPU if on_cpu else Inputs.largest_batch
    size = default_batch_size(unlabeled // 2, hardware.ranks, largest, hardware.accelerator)
    config = replace(config, regularization=replace(rule, batch_size=rule.batch_size or size))
    if config.epochs is not None or config.max_steps is not None:
        return config
    examples = min(_TAUGHT_EPOCHS * unlabeled, _TAUGHT_ON_CPU if on_cpu else math.inf)
    return replace(config, max_steps=max(_FEWEST_STEPS, int(examples // (rule.batch_size or size))))


def resolve_views[C](
    given: Given[C], parent: PretrainConfig, encoder: Encoder, unlabeled: Settings | None = None
) -> ViewsConfig:
    """Return the views of a new classifier: the pretraining's, under the user's own settings.

    Labelled images keep their colours. With `unlabeled`, a method's default views, this returns
    the views of the unlabelled images instead.
    """
    size, sections = encoder.image_size, ["views", *["unlabeled_views"] * (unlabeled is not None)]
    own = inheritance.inherited_views(parent, given.settings)
    own |= {"size": None}  # a classifier is used at the size that it was trained at
    layers = [own | (COLORS_KEPT if unlabeled is None else {})]
    for section in sections:
        layers.append(given.settings.get(section) or {})
        parse_views(layers[-1]).check_for(size)
    return (
        parse_views(merge(*({"views": layer} for layer in layers))["views"])
        .filled(unlabeled or {})
        .for_size(size)
    )
