"""An encoder that no run of ours has trained, in the form of a run."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import nn

from crl_lightning.data.record import SplitRecord
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT
from crl_lightning.methods import usual_method
from crl_lightning.networks import Encoder, Stem, build_encoder, default_stem
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.networks.normalization import Normalization, normalization_beside
from crl_lightning.networks.text.models import Texts
from crl_lightning.networks.weights import describe_names, load_weights, weights_digest
from crl_lightning.randomness import seed_torch
from crl_lightning.workflows.config import PretrainConfig, SupervisedConfig
from crl_lightning.workflows.formats import upgrade_settings
from crl_lightning.workflows.output import announce
from crl_lightning.workflows.run import Run, Stage, describe_encoder


def run_of_encoder(
    config: SupervisedConfig,
    backbone: nn.Module | None,
    usual_size: int | None,
    texts: Texts,
    earlier: Run | None = None,
) -> Run:
    """That of `config.encoder`, whose size and stem `config` then holds.

    `earlier` is the run that is being resumed, if any.
    """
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
    config.image_size = size = config.image_size or usual_size
    usual = default_stem(name, size)
    config.stem = config.stem or ("standard" if usual and weights else usual)
    encoder = _built(name, size, config.stem, config.encoder_args, backbone, config.seed, texts)
    if weights is not None and (left := load_weights(encoder.backbone, Path(weights))):
        announce({"left out": f"{describe_names(left)}, which the encoder does not use"})
    if weights is not None or config.mean is not None:
        _normalize(encoder, config, earlier)
    warm = bool(weights) or is_pretrained(name) or is_class_path(name)
    outside = "the file of weights" if weights else None
    return _as_run(encoder, name, config.stem, config.encoder_args, warm, outside)


def _normalize(encoder: Encoder, config: SupervisedConfig, earlier: Run | None) -> None:
    """Give `encoder` the normalisation that its weights were trained with, and print that."""
    chosen = _given_normalization(config)
    if chosen is None and earlier is not None:  # whatever lies beside the weights by now
        first = earlier.checkpoint["encoder"]["untrained"]
        mean, std = (first[name].flatten().tolist() for name in ("mean", "std"))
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


def reinitialized(source: Run, config: SupervisedConfig) -> Run:
    """The network of `source` with random weights. It keeps the split."""
    spec = source.checkpoint["encoder"]
    require(
        not spec["name"].startswith(OBJECT),
        "Random weights need the encoder built again, so give it by name or by class path.",
    )
    size, stem = config.image_size or spec["image_size"], config.stem or spec["stem"]
    args = spec["args"] | config.encoder_args
    encoder = _built(spec["name"], size, stem or "standard", args, None, config.seed)
    if given := _given_normalization(config):
        given.apply_to(encoder)
    run = _as_run(encoder, spec["name"], stem, args, warm=False, outside=None)
    run.checkpoint["split"] = source.checkpoint["split"]
    run.pretraining["config"]["method"] = source.method[0]
    run.pretraining["config"]["views"] = upgrade_settings(source.pretraining["config"])["views"]
    return run


def _built(
    name: str,
    size: int | None,
    stem: Stem | None,
    args: Mapping[str, Any],
    backbone: nn.Module | None,
    seed: int,
    texts: Texts | None = None,
) -> Encoder:
    seed_torch(seed)
    if backbone is not None:
        return Encoder(copy.deepcopy(backbone), cast(int, size))
    return build_encoder(name, size, stem, args, texts)


def _as_run(
    encoder: Encoder,
    name: str,
    stem: Stem | None,
    args: dict[str, Any],
    warm: bool,
    outside: str | None,
) -> Run:
    config = PretrainConfig(
        encoder=name, encoder_args=args, stem=stem, image_size=encoder.image_size
    )
    config.method = {"name": usual_method(encoder)}
    config.freeze_batchnorm = is_pretrained(name) or outside is not None
    config.views, run = config.views.for_size(encoder.image_size), Run(name)
    run.checkpoint = {
        "run_id": weights_digest(encoder),
        "global_step": 0,
        "command": "probe",
        "encoder": describe_encoder(encoder, name, stem, args),
        "state_dict": encoder.state_dict(prefix="encoder."),
        "split": SplitRecord.empty().state_dict(),
        "pretraining": {
            "config": plain(config),
            "stage": Stage(0, 0, True, warm, has_baseline=False)._asdict(),
            "state_dict": None,
            "ancestry": {"outside": outside},
        },
    }
    return run
