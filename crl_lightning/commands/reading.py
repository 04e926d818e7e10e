"""How a command reads its sources: by its own settings, and by what earlier runs decided."""

import os
from dataclasses import replace

from torch import nn

from crl_lightning.config.given import Given
from crl_lightning.config.resolve import requested_config
from crl_lightning.config.schema import (
    ENCODER_SETTINGS,
    DiagnoseConfig,
    FinetuneConfig,
    FromRunConfig,
    PretrainConfig,
    SupervisedConfig,
)
from crl_lightning.config.settings import Settings
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.indexing.data_index import DataIndex, Rules
from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.errors import abridge, require
from crl_lightning.networks.backbones import library_model
from crl_lightning.networks.text.models import is_text_model
from crl_lightning.reporting.terminal import announce
from crl_lightning.runs.named import check_named, named_source
from crl_lightning.runs.run import Run, UnsavedRun


def reading_rules(
    config: PretrainConfig | FromRunConfig,
    inherited: SplitRecord | None = None,
    earlier: Run | None = None,
) -> Rules:
    """Return how to read the sources, given the parent's split and the run's own last save."""
    views, keep = getattr(config, "views", None), config.trainer.cache is not False
    levels: Levels | None = Levels(tiff_alpha=views is None or views.preset == "natural")
    if earlier is not None:
        state = earlier.state
        return Rules(config.encoding, state.literal_layouts, state.split.levels, keep, False)
    if inherited is not None and len(inherited.hashes):
        levels = inherited.levels
    if config.pixel_range is not None:
        span = float(config.pixel_range[0]), float(config.pixel_range[1])
        levels = (levels or Levels())._replace(integers=span, floats=span)
    return Rules(config.encoding, False, levels, keep, check_range=config.pixel_range is None)


def refuse_idle_range(config: PretrainConfig | FromRunConfig, *data_indexes: DataIndex) -> None:
    """Refuse a `--pixel_range` that applies to none of the sources."""
    require(
        config.pixel_range is None or any(data_index.deep for data_index in data_indexes),
        "--pixel_range is for images of more than 8 bits, and this data has none. Leave it out.",
    )


def require_one_source(config: FromRunConfig) -> None:
    """Refuse a config that names both a run and an encoder, or neither."""
    require(
        bool(config.run) != bool(config.encoder) and not (config.run and config.weights),
        "Give either the --out folder of an earlier run, or --encoder and any --weights.",
    )


def named_run(config: FromRunConfig) -> Run | None:
    """Return the run that the config names, or None if it names a sound `--encoder` instead."""
    require_one_source(config)
    if not config.run:
        check_named(config)
        return None
    if not isinstance(config, FinetuneConfig):  # which may train at another size
        config.refuse_encoder("goes with --encoder. A run brings its own")
    return Run(config.run)


def encoder_as_run(
    config: FromRunConfig,
    module: nn.Module | None,
    inputs: Inputs | None = None,
    accelerator: str = "cpu",
) -> Run:
    """Return `--encoder` in place of a run, at a size that suits any `inputs` or else its own."""
    name, size = str(config.encoder), config.image_size
    if inputs is not None:
        size = inputs.usual_size(name, accelerator, size)
    elif size is None:
        model = library_model(name)
        size = model.own_size() if model else None
        require(
            size or is_text_model(name), f"Give --image_size, since {name} has none of its own."
        )
    source = named_source(config, module, size, None)
    if not source.pretraining.stage.warm:
        announce({"weights": "random, since --encoder has no tag and there are no --weights"})
    return UnsavedRun(source)


def run_or_encoder(
    run: str | os.PathLike[str] | None, encoder: nn.Module | str | None, settings: Settings
) -> tuple[Run, nn.Module | None]:
    """Return the run or the encoder of a command that has no config, and any module given."""
    unknown = sorted(settings.keys() - {*ENCODER_SETTINGS})
    require(not unknown, f"There is no setting {abridge(unknown)}. --help lists the settings.")
    given = Given.read(FromRunConfig, None, settings, run=run, encoder=encoder)
    config = requested_config(given)
    return named_run(config) or encoder_as_run(config, given.module), given.module


def scored_like[C: SupervisedConfig | DiagnoseConfig](config: C, run: Run) -> C:
    """Return the config with the run's full path and, if it names no data, the run's labels."""
    own, config = run.state.config, replace(config, run=os.fspath(run))
    if config.data:
        return config
    return replace(
        config,
        data=getattr(own, "labeled", None) or own.data,
        encoding=config.encoding or own.encoding,
        val=config.val or own.val,
        test=config.test or own.test,
    )
