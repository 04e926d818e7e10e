"""What a command prints at its start and its end."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_SCORES = {
    "probe/top1": "linear probe, top-1",
    "probe/top5": "linear probe, top-5",
    "knn/top1": "kNN",
    "fewshot/1": "1-shot",
    "fewshot/5": "5-shot",
}


def _console() -> Console:
    # Users' file and class names must not be read as markup.
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    """Print one unwrapped line."""
    _console().print(text.encode(errors="replace").decode(), soft_wrap=True)


def print_facts(facts: Mapping[str, Any]) -> None:
    """Print names and values in two columns."""
    for name, value in facts.items():
        say(f"{name:<10} {value}")


def print_scores(summary: Mapping[str, Any]) -> None:
    """Print trained beside untrained, and the bound."""
    if "probe/top1" not in summary:
        say("No scores: the data has no usable labels. Give --labeled, or run crl probe later.")
        return
    mark = " (used labels)" if summary["used_labels"] else ""
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(f"{summary['data/reported']:,} held-out images")
    for heading in (f"trained{mark}", "untrained", "change"):
        table.add_column(heading, justify="right")
    for name, title in _SCORES.items():
        trained, untrained = summary[name], summary[f"untrained/{name}"]
        table.add_row(
            title, f"{trained:.1%}", f"{untrained:.1%}", f"{100 * (trained - untrained):+.1f}"
        )
    _console().print(table)
    if summary["data/reported_seen"]:
        say(
            f"{summary['data/reported_seen']:,} of these images, or others of their groups, were "
            "trained on before they were held out, so the scores may be optimistic."
        )
    if "bound/lemma_bound" in summary:
        bound, chance = summary["bound/lemma_bound"], summary["bound/ell0"]
        verdict = "vacuous: chance is" if bound >= chance else "chance is"
        say(
            f"Mean classifier on class pairs: error {summary['bound/err_binary']:.1%}, "
            f"loss {summary['bound/L_mu']:.3f} <= bound {bound:.3f} ({verdict} {chance:.3f})"
        )
