"""How a command reads its sources: by its own settings, and by what earlier runs decided."""

from typing import Any

from crl_lightning.data.catalog import Catalog, Rules, open_catalog
from crl_lightning.data.levels import Levels
from crl_lightning.data.record import SplitRecord
from crl_lightning.data.sources import Source, name_of
from crl_lightning.data.sources.parts import Parts
from crl_lightning.errors import require
from crl_lightning.workflows.config import FromRunConfig, PretrainConfig
from crl_lightning.workflows.describing import describe_sources
from crl_lightning.workflows.output import announce
from crl_lightning.workflows.run import Run

HELD_OUT = ("val", "test")


def rules_for(
    config: PretrainConfig | FromRunConfig,
    inherited: SplitRecord | None = None,
    earlier: Run | None = None,
) -> Rules:
    """`inherited` is the split of the run that it starts from. `earlier` is its own last save."""
    views, keep = getattr(config, "views", None), config.trainer.cache is not False
    levels: Levels | None = Levels(tiff_alpha=views is None or views.preset == "natural")
    if earlier is not None:
        return Rules(config.encoding, earlier.reads_literally, earlier.split.levels, keep, False)
    if inherited is not None and len(inherited.hashes):
        levels = inherited.levels
    if config.pixel_range is not None:
        span = float(config.pixel_range[0]), float(config.pixel_range[1])
        levels = (levels or Levels())._replace(integers=span, floats=span)
    return Rules(config.encoding, False, levels, keep, check_range=config.pixel_range is None)


def refuse_idle_range(config: PretrainConfig | FromRunConfig, *catalogs: Catalog) -> None:
    """Refuse a `--pixel_range` that applies to none of the sources."""
    require(
        config.pixel_range is None or any(catalog.deep for catalog in catalogs),
        "--pixel_range is for images of more than 8 bits, and this data has none. Leave it out.",
    )


def with_held_out(source: Source | Catalog, config: Any, objects: dict[str, Source]) -> Any:
    """Return `source` with the `--val` and `--test` of `config`, which then names them in full."""
    parts = {key: objects.get(key, getattr(config, key)) for key in HELD_OUT}
    given = {key: part for key, part in parts.items() if part is not None}
    for key, part in given.items():
        setattr(config, key, name_of(part))
    return Parts(source, **given) if given and not isinstance(source, Catalog) else source


def take_labeled_data(config: Any, run: Run) -> None:
    """Have `config`, which names no data, score on what `run` was scored on."""
    config.data, config.encoding = run.labeled_data, config.encoding or run.encoding
    for key in HELD_OUT:
        setattr(config, key, getattr(config, key) or run.checkpoint["config"].get(key))


def read_inputs(config: FromRunConfig, run: Run, objects: dict[str, Source]) -> Catalog:
    """Read the data that `run` is to be applied to, and print how it was read."""
    source = objects.get("data", str(config.data))
    catalog = open_catalog(source, rules=rules_for(config, run.split))
    refuse_idle_range(config, catalog)
    announce(describe_sources(catalog))
    return catalog
