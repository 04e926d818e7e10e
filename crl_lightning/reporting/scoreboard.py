"""The table of final accuracies, shared by the terminal and the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crl_lightning.reporting.glossary import CLASSIFIER, FROZEN_SCORES

_TUNED = {"finetune/": "fine-tuned", "frozen/": "linear probe", "scratch/": "from scratch"}


class Scoreboard(NamedTuple):
    """Each row has a title, and then a cell for each heading."""

    headings: list[str]
    rows: list[list[str]]


def interval(values: Mapping[str, Any], name: str) -> str:
    """Return a score's 95% interval as text, or "" if it has none."""
    low, high = values.get(f"{name}_low"), values.get(f"{name}_high")
    return "" if low is None or high is None else f"{100 * low:.1f}-{100 * high:.1f}"


def scoreboard(values: Mapping[str, Any]) -> Scoreboard | None:
    """Return the table of the scores in `values`, or None if there are none."""
    titles, columns = FROZEN_SCORES, {"": "trained", "untrained/": "untrained"}
    if "finetune/top1" in values:
        titles, columns = CLASSIFIER, _TUNED
    elif "knn/top1" not in values:
        columns = {"monitor/": "accuracy"}
    elif "untrained/knn/top1" not in values:
        columns = {"": "accuracy"}
    first, *others = columns = columns | {"teacher/": "teacher"}
    names = [name for name in titles if first + name in values]
    if not names:
        return None
    others = [prefix for prefix in others if any(prefix + name in values for name in names)]
    table = {
        columns[first]: [f"{values[first + name]:.1%}" for name in names],
        "95% interval": [interval(values, first + name) for name in names],
    }
    for prefix in others:
        cells = [values.get(prefix + name) for name in names]
        table[columns[prefix]] = list(map(_share, cells))
        if prefix == "untrained/":
            pairs = zip((values[name] for name in names), cells, strict=True)
            table["change"] = ["" if b is None else f"{100 * (a - b):+.1f}" for a, b in pairs]
    table = {heading: cells for heading, cells in table.items() if any(cells)}
    rows = zip((titles[name] for name in names), *table.values(), strict=True)
    return Scoreboard(list(table), [list(row) for row in rows])


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def label_counts(values: Mapping[str, Any]) -> list[int]:
    """Return the numbers of labels per class for which `values` has an accuracy."""
    counts = (name.removeprefix("labels/") for name in values if name.startswith("labels/"))
    return sorted(int(count) for count in counts if count.isdigit())
