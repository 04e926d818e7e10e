"""Encoders that no run has trained: `--encoder` with any `--weights`, and random weights."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch import nn

from crl_lightning.config.schema import FromRunConfig, PretrainConfig, SupervisedConfig
from crl_lightning.errors import require
from crl_lightning.imports import OBJECT
from crl_lightning.methods import usual_method
from crl_lightning.networks import Encoder, Stem, build_encoder, default_stem
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.networks.normalization import (
    SELF_SUPERVISED,
    Normalization,
    normalization_beside,
)
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.networks.text.models import Texts, is_text_model
from crl_lightning.networks.weights import load_weights
from crl_lightning.randomness import seed_torch
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.source import ModelSource

EncoderConfig = PretrainConfig | FromRunConfig


def check_named(config: EncoderConfig) -> None:
    """Refuse what is wrong with `config.encoder` and its weights, before any long scan of data."""
    name = str(config.encoder)
    model = library_model(name)
    if config.weights is not None:
        require(
            model or not is_text_model(name),
            "--weights are for images. Give a text model as --encoder hf:FOLDER.",
        )
        advice = "--weights" if is_text_model(name) else "its tag"
        require(not is_pretrained(name), f"{name} brings its own weights. Leave out {advice}.")
        require(
            config.image_size or (model and model.own_size()),
            "Give --image_size, the size that these weights were trained at.",
        )


def named_encoder(
    config: EncoderConfig,
    module: nn.Module | None,
    usual_size: int | None,
    texts: Texts | None,
    resumed: EncoderSpec | None = None,
) -> Encoder:
    """Build the encoder that `config` describes, with its weights and its normalisation.

    `usual_size` is None for text. A `resumed` run keeps the normalisation that it began with.
    """
    name, size, loaded = str(config.encoder), config.image_size or usual_size, None
    require(config.mean is None or usual_size, "--mean and --std are for images. Leave them out.")
    seed_torch(getattr(config, "seed", 0))
    if module is not None:
        encoder = Encoder(copy.deepcopy(module), cast(int, size)).train()
    else:
        encoder = build_encoder(name, size, _stem(config, size), config.encoder_args, texts)
    if config.weights is not None:
        loaded = load_weights(encoder.backbone, Path(config.weights), config.weights_prefix)
        announce(loaded.facts)
    if loaded or config.mean is not None:
        _normalize(encoder, config, resumed, bool(loaded and loaded.self_supervised))
    return encoder


def named_source(
    config: EncoderConfig,
    module: nn.Module | None,
    usual_size: int | None,
    texts: Texts | None,
    resumed: EncoderSpec | None = None,
) -> ModelSource:
    """Return the source that `config.encoder` names. The arguments are `named_encoder`'s."""
    name, weights = str(config.encoder), config.weights
    if weights is not None:
        check_named(config)
    encoder = named_encoder(config, module, usual_size, texts, resumed)
    described = PretrainConfig(
        method={"name": usual_method(encoder)},
        encoder=name,
        encoder_args=config.encoder_args,
        stem=_stem(config, encoder.image_size),
        weights=weights,
    )
    pretrained = described.starts_published or is_class_path(name)
    return ModelSource.of_encoder(encoder, described, pretrained, module=module)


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


def _stem(config: EncoderConfig, size: int | None) -> Stem | None:
    return config.stem or default_stem(str(config.encoder), size, config.weights is not None)


def _normalize(
    encoder: Encoder, config: EncoderConfig, resumed: EncoderSpec | None, self_supervised: bool
) -> None:
    """Give `encoder` the normalisation that its weights were trained with, and print that."""
    chosen = _given_normalization(config)
    if chosen is None and resumed is not None:  # whatever lies beside the weights by now
        mean, std = (resumed.untrained[name].flatten().tolist() for name in ("mean", "std"))
        chosen = Normalization(mean, std, "as when the run began")
    elif chosen is None:
        model = library_model(str(config.encoder))
        architecture = model.architecture if model else None
        chosen = normalization_beside(Path(str(config.weights)), architecture)
        chosen = chosen or (SELF_SUPERVISED if self_supervised else None)
    if chosen is not None:
        chosen.apply_to(encoder)
    values = encoder.preprocessing()
    origin = chosen.origin if chosen else "by default; if the weights differ, give --mean and --std"
    announce({"pixels": f"mean {values['mean']} and std {values['std']}, {origin}"})


def _given_normalization(config: EncoderConfig) -> Normalization | None:
    if config.mean is None or config.std is None:
        return None
    return Normalization(config.mean, config.std, "that you gave")
