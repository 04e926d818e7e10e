"""Encoders that no run has trained: `--encoder` with any `--weights`, and random weights."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch import nn

from crl_lightning.config.schema import PretrainConfig, SupervisedConfig
from crl_lightning.errors import require
from crl_lightning.imports import OBJECT
from crl_lightning.methods import usual_method
from crl_lightning.networks import Encoder, build_encoder, default_stem
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.networks.normalization import Normalization, normalization_beside
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.networks.text.models import Texts
from crl_lightning.networks.weights import describe_names, load_weights
from crl_lightning.randomness import seed_torch
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.source import ModelSource


def named_source(
    config: SupervisedConfig,
    module: nn.Module | None,
    usual_size: int | None,
    texts: Texts,
    resumed: EncoderSpec | None = None,
) -> ModelSource:
    """Return the source that `config.encoder` names. A `resumed` run keeps its normalisation."""
    name, weights = str(config.encoder), config.weights
    require(config.mean is None or usual_size, "--mean and --std are for images. Leave them out.")
    if weights is not None:
        require(not is_pretrained(name), f"{name} brings its own weights. Leave out its tag.")
        require(usual_size, "--weights are for images. Give a text model as --encoder hf:FOLDER.")
        model = library_model(name)
        require(
            config.image_size or (model and model.own_size()),
            "Give --image_size, the size that these weights were trained at.",
        )
    size = config.image_size or usual_size
    usual_stem = default_stem(name, size)
    stem = config.stem or ("standard" if usual_stem and weights else usual_stem)
    seed_torch(config.seed)
    if module is not None:
        encoder = Encoder(copy.deepcopy(module), cast(int, size))
    else:
        encoder = build_encoder(name, size, stem, config.encoder_args, texts)
    if weights is not None and (left := load_weights(encoder.backbone, Path(weights))):
        announce({"left out": f"{describe_names(left)}, which the encoder does not use"})
    if weights is not None or config.mean is not None:
        _normalize(encoder, config, resumed)
    described = PretrainConfig(
        method={"name": usual_method(encoder)},
        encoder=name,
        encoder_args=config.encoder_args,
        stem=stem,
    )
    pretrained = bool(weights) or is_pretrained(name) or is_class_path(name)
    unknown = "the file of weights" if weights else None
    return ModelSource.of_encoder(encoder, described, pretrained, unknown, module)


def reinitialized(source: ModelSource, config: SupervisedConfig) -> ModelSource:
    """Return the network of `source` with random weights. It keeps the split and the views."""
    spec = source.spec
    require(
        not spec.name.startswith(OBJECT),
        "Random weights need the encoder built again, so give it by name or by class path.",
    )
    size, stem = config.image_size or spec.image_size, config.stem or spec.stem
    args = {**spec.args, **config.encoder_args}
    seed_torch(config.seed)
    encoder = build_encoder(spec.name, size, stem or "standard", args)
    if given := _given_normalization(config):
        given.apply_to(encoder)
    described = PretrainConfig(
        method=dict(source.method),
        encoder=spec.name,
        encoder_args=args,
        stem=stem,
        views=source.pretraining.config.views,
    )
    random = ModelSource.of_encoder(encoder, described, pretrained=False, module=source.module)
    return replace(random, split=source.split)


def _normalize(encoder: Encoder, config: SupervisedConfig, resumed: EncoderSpec | None) -> None:
    """Give `encoder` the normalisation that its weights were trained with, and print that."""
    chosen = _given_normalization(config)
    if chosen is None and resumed is not None:  # whatever lies beside the weights by now
        mean, std = (resumed.untrained[name].flatten().tolist() for name in ("mean", "std"))
        chosen = Normalization(mean, std, "as when the run began")
    elif chosen is None:
        model = library_model(str(config.encoder))
        architecture = model.architecture if model else None
        chosen = normalization_beside(Path(str(config.weights)), architecture)
    if chosen is not None:
        chosen.apply_to(encoder)
    values = encoder.preprocessing()
    origin = chosen.origin if chosen else "by default; if the weights differ, give --mean and --std"
    announce({"pixels": f"mean {values['mean']} and std {values['std']}, {origin}"})


def _given_normalization(config: SupervisedConfig) -> Normalization | None:
    if config.mean is None or config.std is None:
        return None
    return Normalization(config.mean, config.std, "that you gave")
