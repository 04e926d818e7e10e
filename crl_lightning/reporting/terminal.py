"""What a command prints at its start and its end."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.table import Table

from crl_lightning.cluster import global_rank
from crl_lightning.console import Console
from crl_lightning.evaluation.advice import advise
from crl_lightning.reporting.glossary import (
    CERTIFICATES,
    PRETRAINED_START,
    certificate_caveats,
    oddities,
    show,
    standing,
)
from crl_lightning.reporting.scoreboard import label_counts, scoreboard
from crl_lightning.reporting.speed import time_line

_WIDEST = 200
_TITLES = {"explained": "Variance explained by reconstructions", "active": "active units"}


def _console() -> Console:
    # Users' file and class names must not be read as markup.
    return Console(markup=False, emoji=False, highlight=False)


def _cells(cells: Iterable[str]) -> list[str]:
    """Write ± as +/- if the terminal is ASCII only."""
    sign = "+/-" if _console().options.ascii_only else "±"
    return [cell.replace("±", sign) for cell in cells]


def say(text: str) -> None:
    """Print one unwrapped line."""
    _console().print(text, soft_wrap=True)


def announce(facts: Mapping[str, Any]) -> None:
    """Print names and values in two columns, once for all ranks."""
    if global_rank() == 0:
        for name, value in facts.items():
            say(f"{name:<10} {value}")


def print_results(summary: Mapping[str, Any]) -> None:
    """Print a command's scores, bounds, certificates, timing and verdict."""
    if "data/reported" in summary:
        _print_scores(summary)
    elif "step" in summary:
        say("No scores: the data has no usable labels. Give --labeled, or run crl probe later.")
    if skipped := summary.get("data/unreadable"):
        say(f"Unreadable inputs that were skipped: {skipped:,}")
    if odd := oddities(summary):
        say(odd)
    if "health/perplexity" in summary:
        before = summary.get("untrained/health/perplexity")
        now = f"Held-out perplexity: {summary['health/perplexity']:,.1f}"
        say(now + (f", from {before:,.1f}" if before else ""))
    if "regularization/held_out" in summary:
        say(standing(summary))
    if "health/explained" in summary:
        shown = (n for n in ("explained", "active") if f"health/{n}" in summary)
        say("; ".join(f"{_TITLES[n]}: {show(summary, f'health/{n}')}" for n in shown))
    if "bound/temperature" in summary:
        _print_bounds(summary)
    if left_out := summary.get("bound/classes_left_out"):
        say(f"Classes left out of the bounds for having too few examples: {left_out:,}")
    if "certificate/delta" in summary:
        declared = ", as you declared the data unseen" * summary["certificate/declared_unseen"]
        say(f"Certified, each with probability {1 - summary['certificate/delta']:g}{declared}:")
        for name in (name for name in CERTIFICATES if f"certificate/{name}" in summary):
            say(f"  {CERTIFICATES[name]} is at most {_bound(summary, f'certificate/{name}')}")
        for caveat in certificate_caveats(summary):
            say(f"  {caveat}")
    elif "certificate/withheld" in summary and {"data/reported", "bound/tau"} & summary.keys():
        say(f"No certificates. {summary['certificate/withheld']}")
    for line in advise(summary)[:1]:
        say(line)
    if spent := time_line(summary):
        say(f"Took {spent}.\n{summary['time/advice']}")
    if "verdict/text" in summary:
        say(f"\n{summary['verdict/text']}")


def _bound(summary: Mapping[str, Any], name: str) -> str:
    return show(summary, name) + " (vacuous)" * bool(summary.get(f"{name}_vacuous"))


def _print_bounds(summary: Mapping[str, Any]) -> None:
    table = Table("Mean classifier", "temperature", "loss", "bound", "chance", box=box.SIMPLE_HEAD)
    tasks = {
        "pairs of classes": ("L_mu", "lemma_bound", "ell0"),
        "all classes": ("CE", "CE_bound", "H"),
    }
    best = " (best here)" if summary["bound/best/descriptive"] else " (best)"
    for task, names in tasks.items():
        for prefix, note in (("bound/", ""), ("bound/best/", best)):
            if prefix + names[1] in summary:
                cells = _cells(_bound(summary, prefix + name) for name in names)
                table.add_row(task, f"{summary[f'{prefix}temperature']:g}{note}", *cells)
    _console().print(table)


def _print_scores(summary: Mapping[str, Any]) -> None:
    board = scoreboard(summary)
    assert board is not None
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    mark = "\n(used labels)" * summary["used_labels"]
    table.add_column(f"{summary['data/reported']:,} test examples{mark}", no_wrap=True)
    for heading in board.headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in board.rows:
        table.add_row(*_cells(row))
    console = _console()
    # A narrow terminal may wrap the lines, but no figure is cut short.
    table.width = console.measure(table, options=console.options.update_width(_WIDEST)).maximum
    console.print(table, crop=False)
    if counts := label_counts(summary):
        points = (f"{count:,}: {summary[f'labels/{count}']:.1%}" for count in counts)
        say(f"Linear probe by labels per class, {'; '.join(points)}")
    if summary.get("untrained/pretrained"):
        say(PRETRAINED_START)
    if summary["data/reported_seen"]:
        say(
            f"{summary['data/reported_seen']:,} of these examples, their near copies or others of "
            "their groups were trained on, so the scores may be optimistic."
        )
