"""How a command reads its sources: by its own settings, and by what earlier runs decided."""

import os
from dataclasses import replace

from crl_lightning.config.schema import (
    DiagnoseConfig,
    FromRunConfig,
    PretrainConfig,
    SupervisedConfig,
)
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.indexing.data_index import DataIndex, Rules
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.errors import require
from crl_lightning.runs.run import Run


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


def named_run(config: FromRunConfig) -> Run:
    """Return the run that the config names."""
    require(config.run, "No run was given. Name the --out folder of an earlier run first.")
    return Run(str(config.run))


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
