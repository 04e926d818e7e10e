"""Pretraining settings that are chosen from the data and the machine."""

import math
from dataclasses import replace
from typing import cast

from crl_lightning.augment.pipeline import UserPipeline
from crl_lightning.data import Corpus
from crl_lightning.data.catalog import Catalog, source_name
from crl_lightning.data.pretraining import default_batch_size
from crl_lightning.files import plain
from crl_lightning.methods import method_class
from crl_lightning.networks import default_stem
from crl_lightning.networks.backbones import LINEAR, is_class_path, is_pretrained, library_model
from crl_lightning.networks.encoder import Encoder, batch_norms
from crl_lightning.optim import OptimizerConfig
from crl_lightning.workflows.config import Precision, PretrainConfig
from crl_lightning.workflows.hardware import Hardware

_SMALLEST_SIZE, _LINEAR_SIZES = 16, (4, 128)
_LARGEST_SIZE = {"cpu": 64, "cuda": 224}
_ENCODER = {"cpu": "small_cnn", "cuda": "resnet18"}
_EPOCHS, _CPU_EXAMPLES = 100, 500_000


def complete(
    config: PretrainConfig, corpus: Corpus, hardware: Hardware, pipeline: UserPipeline | None
) -> PretrainConfig:
    """`config` with all that shapes training filled in, but for the optimiser."""
    device, images = hardware.accelerator, len(corpus.pretrain_rows)
    encoder, args = config.encoder or _ENCODER[device], config.encoder_args
    method = method_class(config.method["name"])
    asked = config.image_size or (pipeline and pipeline.output_size())
    size = asked or usual_size(corpus.data, encoder, device)
    if config.encoder is None:
        own = method.default_network(size, device)
        encoder, args = own.get("encoder", encoder), own.get("encoder_args", {}) | args
        size = asked or own.get("image_size", size)
    epochs = config.epochs
    if epochs is None and config.max_steps is None:
        epochs = affordable_epochs(_EPOCHS, images, device)
    views = config.views.filled(method.default_views).for_size(size)
    frozen = is_pretrained(encoder) if config.freeze_batchnorm is None else config.freeze_batchnorm
    return replace(
        config,
        data=corpus.data.name,
        labeled=None if config.labeled is None else source_name(config.labeled),
        encoder=encoder,
        encoder_args=args,
        stem=config.stem or default_stem(encoder, size),
        freeze_batchnorm=frozen,
        image_size=size,
        batch_size=config.batch_size or default_batch_size(images, hardware.ranks),
        epochs=epochs,
        views=replace(views, albumentations=plain(pipeline.as_dict()) if pipeline else None),
        trainer=replace(config.trainer, precision=cast(Precision, hardware.precision)),
    )


def complete_optimizer(config: PretrainConfig, encoder: Encoder) -> OptimizerConfig:
    """The usual rate undoes pretrained weights, and collapses a ViT, which has no BatchNorm."""
    name = cast(str, config.encoder)
    if is_pretrained(name):
        return config.optimizer.completed(slower=40)
    usual = is_class_path(name) or batch_norms(encoder)
    return config.optimizer.completed(slower=1 if usual else 4)


def affordable_epochs(epochs: int, images: int, device: str) -> int:
    """`epochs`, or fewer if they would take a CPU too long."""
    return min(epochs, math.ceil(_CPU_EXAMPLES / max(1, images))) if device == "cpu" else epochs


def usual_size(catalog: Catalog, encoder: str, device: str) -> int:
    """The size that the encoder was made for, and else the images' own, within limits."""
    least, most = _LINEAR_SIZES if encoder == LINEAR else (_SMALLEST_SIZE, _LARGEST_SIZE[device])
    size = min(max(catalog.images.typical_side(), least), most)
    model = library_model(encoder)
    return size if model is None else model.own_size() or max(size, model.smallest_size())
