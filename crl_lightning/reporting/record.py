"""Reading a run's folder for its report, whether the run has finished or not."""

import csv
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from crl_lightning.errors import UserError, require
from crl_lightning.reporting.findings import read_findings
from crl_lightning.reporting.metrics_csv import read_rows

CONFIG, SUMMARY, METRICS = "config.yaml", "summary.json", "metrics.csv"
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, csv.Error, yaml.YAMLError)
Series = tuple[list[int], list[float]]


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the sections of settings to dotted names, such as `optimizer.lr`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        inner = value.items() if isinstance(value, Mapping) else [("", value)]
        flat |= {f"{name}.{key}".rstrip("."): item for key, item in inner}
    return flat


@dataclass(frozen=True)
class Record:
    """A run's files. `values` is its summary or, until it has one, its latest evaluation."""

    folder: Path
    settings: dict[str, Any]
    finished: bool
    values: dict[str, Any]
    curves: dict[str, Series]
    findings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Record:
        """Read the folder. A job may be writing to it meanwhile."""
        require(
            (folder / CONFIG).is_file(),
            f"{folder} has no {CONFIG}. Give the --out folder of an earlier command.",
        )
        try:
            settings = flat_settings(yaml.safe_load((folder / CONFIG).read_bytes()))
            finished, curves = (folder / SUMMARY).exists(), _curves(folder / METRICS)
            values = json.loads((folder / SUMMARY).read_bytes()) if finished else _so_far(curves)
            return cls(folder, settings, finished, values, curves, read_findings(folder))
        except _DAMAGE as error:
            raise UserError(
                f"A file of {folder} has been edited or damaged ({' '.join(str(error).split())}). "
                "Restore it."
            ) from error

    @property
    def verdict(self) -> dict[str, Any] | None:
        """The latest verdict."""
        return (self.findings.get("verdicts") or [None])[-1]


def _curves(path: Path) -> dict[str, Series]:
    curves: dict[str, Series] = defaultdict(lambda: ([], []))
    for row in read_rows(path) if path.exists() else []:
        step = int(row.pop("step"))
        for name, text in row.items():
            if text:
                curves[name][0].append(step)
                curves[name][1].append(float(text))
    return dict(curves)


def _so_far(curves: dict[str, Series]) -> dict[str, Any]:
    values: dict[str, Any] = {"step": max((steps[-1] for steps, _ in curves.values()), default=0)}
    for name, (steps, series) in curves.items():
        if name.startswith("monitor/"):
            name = name.removeprefix("monitor/")
            if steps[0] == 0:
                values[f"untrained/{name}"] = series[0]
        values[name] = series[-1]
    return values
