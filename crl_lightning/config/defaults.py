"""Pretraining settings that are chosen from the data and the machine."""

import math
from dataclasses import replace
from typing import cast

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.config.adaptation import is_brief, published_slower
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.config.settings import Settings, read_settings
from crl_lightning.data import Corpus
from crl_lightning.data.sampling.batch_size import default_batch_size
from crl_lightning.methods import method_class
from crl_lightning.networks import default_stem
from crl_lightning.networks.backbones import is_class_path
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.networks.encoder import Encoder
from crl_lightning.optim import OptimizerConfig

_EPOCHS, _CPU_EXAMPLES = 100, 500_000
# The jobs on which the quick recipe was measured to win, and those that were published.
_QUICK_SIZES, _QUICK_EXAMPLES, _FEWEST_IMAGES = range(28, 33), range(140_000, 600_001), 40_000
_LONG = {"cifar10_resnet18": (200, 40_000), "imagenet_resnet50": (100, 100_000)}  # epochs, images


def default_recipe(
    asked: PretrainConfig, usual: PretrainConfig, images: int, hardware: Hardware
) -> Settings:
    """Return the settings of the recipe that suits the job, which is `usual` without one.

    None suits if the user `asked` for a learning rate or a weight decay, as that is for AdamW.
    """
    if usual.starts_published:
        return {}
    if _is_chosen(asked.optimizer) or usual.method["name"] != "simclr" or usual.image_size is None:
        return {}
    batch = usual.batch_size or default_batch_size(
        images, hardware.ranks, accelerator=hardware.accelerator
    )
    by_steps = usual.max_steps and usual.max_steps * batch
    by_epochs = usual.epochs and usual.epochs * images
    examples = min(limit for limit in (by_steps, by_epochs) if limit is not None)
    standard_views = usual.views.enabled and usual.views.albumentations is None
    if (
        hardware.accelerator == "cpu"
        and asked.encoder is None
        and standard_views
        and usual.image_size in _QUICK_SIZES
        and examples in _QUICK_EXAMPLES
        and images >= _FEWEST_IMAGES
    ):
        return _parts_of("cifar10_cpu", "encoder", "method", "optimizer", "views")
    name = "cifar10_resnet18" if usual.stem == "small" else "imagenet_resnet50"
    epochs, fewest = _LONG[name]
    untrained_resnet = default_stem(cast(str, usual.encoder), usual.image_size) is not None
    if (
        untrained_resnet
        and not usual.starts_published
        and images >= fewest
        and examples >= epochs * images
    ):
        natural = standard_views and usual.views.preset == "natural"
        return _parts_of(name, "method", "optimizer", *["views"] * natural)
    return {}


def _is_chosen(optimizer: OptimizerConfig) -> bool:
    """Return whether the user chose the optimiser, if only by a setting that is AdamW's."""
    return (optimizer.name, optimizer.lr, optimizer.weight_decay) != (None, None, None)


def _parts_of(recipe: str, *sections: str) -> Settings:
    return {name: value for name, value in read_settings(recipe).items() if name in sections}


def with_defaults(config: PretrainConfig, corpus: Corpus, hardware: Hardware) -> PretrainConfig:
    """Return the config with its defaults filled in, except those that need the encoder."""
    device, inputs, pipeline = hardware.accelerator, corpus.data.inputs, config.views.albumentations
    method = method_class(config.method["name"])
    asked = config.image_size or (
        None if pipeline is None else UserPipeline(pipeline).output_size()
    )
    usual = method.suggestions(inputs, asked, device)
    encoder, args = config.encoder or usual["encoder"], config.encoder_args
    views = config.views.filled(method.default_views)
    if config.encoder is None:
        views = views if asked or not views.enabled else views.filled(usual.get("views", {}))
        asked, args = asked or usual.get("image_size"), usual.get("encoder_args", {}) | args
    size, epochs = inputs.usual_size(encoder, device, asked), config.epochs
    brief, published = is_brief(config), config.starts_published
    if epochs is None and config.max_steps is None and not brief:
        epochs = usual.get("epochs", affordable_epochs(_EPOCHS, len(corpus.pretrain_rows), device))
    config.views.check_for(size)
    frozen = config.freeze_batchnorm
    frozen = published and method.published.freeze_batchnorm if frozen is None else frozen
    mild = size and min(size, SMALL_IMAGE_SIZE)  # small images' views suit an adaptation too
    optimizer = config.optimizer
    if not _is_chosen(optimizer):
        optimizer = replace(optimizer, **method.default_optimizer)
    return replace(
        config,
        optimizer=optimizer,
        encoder=encoder,
        encoder_args=args,
        stem=config.stem or default_stem(encoder, size, config.weights is not None),
        freeze_batchnorm=frozen,
        image_size=size,
        epochs=epochs,
        views=views.for_size(mild if brief else size),
        train_layers=config.train_layers or (method.published.train_layers if published else "all"),
        keep=config.keep or ("best" if published else "end"),
        trainer=hardware.recorded_in(config.trainer),
    )


def default_optimizer(config: PretrainConfig, encoder: Encoder, corpus: Corpus) -> OptimizerConfig:
    """Return the optimiser's config with a learning rate that suits the encoder."""
    # The usual one undoes pretrained weights, and collapses a ViT, which has no BatchNorm.
    name = cast(str, config.encoder)
    if config.starts_published:
        return config.optimizer.completed(
            slower=published_slower(config, encoder, corpus) / encoder.pace
        )
    usual = is_class_path(name) or batch_norms(encoder)
    return config.optimizer.completed(slower=(1 if usual else 4) / encoder.pace)


def affordable_epochs(epochs: int, images: int, device: str) -> int:
    """Return `epochs`, or fewer if they would take a CPU too long."""
    return min(epochs, math.ceil(_CPU_EXAMPLES / max(1, images))) if device == "cpu" else epochs
