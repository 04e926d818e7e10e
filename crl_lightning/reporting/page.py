"""`report.html`: one file that needs no account, network or script."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from crl_lightning.evaluation.advice import advise
from crl_lightning.files import atomic_write
from crl_lightning.reporting import charts, glossary
from crl_lightning.reporting.record import Record
from crl_lightning.reporting.scoreboard import interval, label_counts, scoreboard
from crl_lightning.reporting.speed import time_line

REPORT = "report.html"
_MARK = '<meta name="generator" content="crl_lightning">'
_COMPARED = {
    "monitor/probe/top1": ("Validation accuracy, linear probe", "accuracy"),
    "monitor/finetune/top1": ("Validation accuracy, fine-tuned", "accuracy"),
    "monitor/knn/top1": ("Validation accuracy, kNN", "accuracy"),
    "train/loss": ("Training loss", "loss"),
    "monitor/bound/best/lemma_bound": ("Bound on pairs of classes, best temperature", "loss"),
    "monitor/health/rankme": ("Effective rank (RankMe)", "directions"),
    "monitor/health/retrieval": ("Positives found", "share"),
}


def is_report(path: Path) -> bool:
    """Return whether `path` is a page that `write_page` wrote."""
    with path.open("rb") as file:
        return _MARK.encode() in file.read(512)


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write the page of one run, or of several side by side."""
    records = [Record.read(folder) for folder in folders]
    with charts.styled():
        runs = [_run(*pair) for pair in zip(records, _names(folders), strict=True)]
        comparison = _comparison(records) if len(records) > 1 else None
    write_page("page.html", out, runs=runs, comparison=comparison)


def write_page(template: str, out: Path, **values: Any) -> None:
    """Render a template to `out`. All `values` are HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.globals.update(glossary=glossary, colors=charts.COLORS, show=glossary.show)
    environment.globals.update(interval=interval, label_counts=label_counts)
    environment.filters["commas"] = "{:,.0f}".format
    page = environment.get_template(template).render(mark=_MARK, **values)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be valid text


def _names(folders: Sequence[Path]) -> list[str]:
    """Return the folders' paths without the parent that they share."""
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(shared)) for folder in folders]


def _run(record: Record, name: str) -> dict[str, Any]:
    values, latest = record.values, record.findings.get("latest", {})
    curves = {
        section: [
            {"title": panel.title, "svg": svg}
            for panel in panels
            if values.get("step") and (svg := charts.curves_chart(panel, record.curves))
        ]
        for section, panels in glossary.CURVES.items()
    }
    ladders = [
        {
            "title": f"The bounds at the {word} temperature",
            "svg": charts.ladder_chart(values, prefix, word),
        }
        for prefix, word in (("bound/", "given"), ("bound/best/", "best"))
        if f"{prefix}temperature" in values and not curves["Bounds"]
    ]
    return {
        **vars(record),
        "name": name,
        "verdict": record.verdict,
        "used_labels": values.get("used_labels") or record.findings.get("used_labels"),
        "board": scoreboard(values),
        "label_curve": label_counts(values) and charts.labels_chart(values, label_counts(values)),
        "advice": advise(values),
        "time": time_line(values),
        "charts": curves | {"Ladders": ladders, "Shape": _shape_charts(record.findings)},
        "latest": latest,
        "map": latest and charts.map_chart(latest["map"]["points"], latest["map"]["labels"]),
    }


def _shape_charts(findings: Mapping[str, Any]) -> list[dict[str, str]]:
    stages = {"untrained": "untrained", "latest": "now"}
    kinds = {
        "spectrum": ("Spectrum", "principal direction"),
        "spreads": ("Spread of each dimension", "dimension, widest first"),
    }
    found = {label: findings[key] for key, label in stages.items() if key in findings}
    return [
        {"title": title, "svg": charts.falling_chart(title, xlabel, lines)}
        for kind, (title, xlabel) in kinds.items()
        if (lines := {label: shape[kind] for label, shape in found.items()})
    ]


def _comparison(records: Sequence[Record]) -> dict[str, Any]:
    names = dict.fromkeys(name for record in records for name in record.settings if name != "out")
    settings = {name: [str(record.settings.get(name, "")) for record in records] for name in names}
    scored_on = {(record.findings.get("scored_on"), record.finished) for record in records}
    return {
        "settings": {name: values for name, values in settings.items() if len(set(values)) > 1},
        "same_split": len(scored_on) == 1,
        "charts": [
            {"title": title, "svg": svg}
            for name, (title, unit) in _COMPARED.items()
            if (svg := charts.comparison_chart(title, unit, [r.curves.get(name) for r in records]))
        ],
    }
