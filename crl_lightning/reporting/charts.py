"""The report's charts, as base64 SVG. Users' text stays out of them, in the escaped HTML."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from crl_lightning.reporting.glossary import LADDER, Curves, reference_title
from crl_lightning.reporting.record import Series

COLORS = [matplotlib.colors.to_hex(color) for color in matplotlib.color_sequences["tab10"]]
_GREY = "#777777"
_MOST_POINTS, _MARKED_POINTS, _FEWEST_FOR_TSNE = 400, 30, 30
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "crl",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLORS),
    "legend.frameon": False,
    "legend.fontsize": 8,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw in the report's style, whatever the user's own matplotlib settings are."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


def _axes(title: str, size: tuple[float, float] = (4, 3.3), left: float = 0.17) -> Axes:
    # Fixed margins, because matplotlib's layout engines take longer than the drawing.
    figure = Figure(size)
    figure.subplots_adjust(left=left, right=0.96, top=0.91, bottom=0.31)
    return figure.add_subplot(title=title)


def _svg(axes: Axes) -> str:
    if axes.get_legend_handles_labels()[1]:
        axes.figure.legend(loc="upper center", bbox_to_anchor=(0.52, 0.18), ncols=2)
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return base64.b64encode(file.getvalue()).decode()


def _plot(axes: Axes, series: Series, **style: Any) -> None:
    steps, values = (np.array(part, float) for part in series)
    if len(steps) > _MOST_POINTS:
        steps, values = (
            np.array([part.mean() for part in np.array_split(whole, _MOST_POINTS)])
            for whole in (steps, values)
        )
    axes.plot(steps, values, marker="." if len(steps) <= _MARKED_POINTS else "", **style)


def _over_steps(axes: Axes, unit: str) -> str:
    axes.set(xlabel="step", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if unit in ("accuracy", "share"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def curves_chart(panel: Curves, curves: Mapping[str, Series]) -> str | None:
    """Draw one run's curves, or return None if the run logged none of them."""
    names = [name for name in panel.lines if name in curves]
    if not names:
        return None
    axes = _axes(panel.title)
    for name in names:
        labeled = len(names) > 1 or panel.chance
        _plot(axes, curves[name], label=panel.lines[name] if labeled else None)
    if panel.chance and panel.chance in curves:
        _plot(axes, curves[panel.chance], color=_GREY, ls="--", label=reference_title(panel.chance))
    axes.set_ylim(*panel.span)
    return _over_steps(axes, panel.unit)


def comparison_chart(title: str, unit: str, runs: Sequence[Series | None]) -> str | None:
    """Draw one metric of several runs, coloured by their order, or return None if none has it."""
    if not any(runs):
        return None
    axes = _axes(title, (4, 2.8))
    axes.figure.subplots_adjust(bottom=0.17)
    for place, series in enumerate(runs):
        if series:
            _plot(axes, series, color=COLORS[place % len(COLORS)])
    return _over_steps(axes, unit)


def labels_chart(values: Mapping[str, Any], counts: Sequence[int]) -> str:
    """Draw the probe's accuracy against the labels per class, with its interval as a band."""
    axes = _axes("Linear probe against the number of labels", (5.5, 3.3), left=0.13)
    labels = [*counts, values["labels/all"]]
    for prefix, label, color in (("", "now", COLORS[0]), ("untrained/", "untrained", _GREY)):
        whole = "solved/top1" if f"{prefix}solved/top1" in values else "probe/top1"
        names = [prefix + name for name in (*(f"labels/{count}" for count in counts), whole)]
        if names[0] in values:
            middle, low, high = ([values[n + end] for n in names] for end in ("", "_low", "_high"))
            axes.plot(labels, middle, marker=".", color=color, label=label)
            axes.fill_between(labels, low, high, color=color, alpha=0.2, linewidth=0)
    axes.set(xscale="log", xlabel="labels per class", ylabel="accuracy")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def ladder_chart(values: Mapping[str, Any], prefix: str, word: str) -> str:
    """Draw the loss and its bounds as bars, with a line at chance."""
    title = f"At the {word} temperature, {values[f'{prefix}temperature']:g}"
    axes, chance = _axes(title, (5.5, 2.6), left=0.33), values[f"{prefix}ell0"]
    axes.figure.subplots_adjust(bottom=0.2, top=0.88)
    bars = {
        title: values[prefix + name] for name, title in LADDER.items() if prefix + name in values
    }
    colors = [COLORS[3] if value >= chance - 1e-9 else COLORS[0] for value in bars.values()]
    axes.bar_label(
        axes.barh(list(bars), list(bars.values()), color=colors),
        fmt="%.3g",
        padding=3,
        bbox={"color": "white", "pad": 1},
    )
    axes.axvline(chance, color=_GREY, ls="--")
    axes.set(xlabel="loss; the dashed line is chance", xlim=(0, 1.15 * max(chance, *bars.values())))
    axes.invert_yaxis()
    return _svg(axes)


def falling_chart(title: str, xlabel: str, lines: Mapping[str, Sequence[float]]) -> str:
    """Draw descending values on a log scale. The last line is in colour, and the others grey."""
    axes, floor = _axes(title, (5.5, 3.3), left=0.13), 1e-6
    for place, (label, values) in enumerate(lines.items(), 1):
        color = COLORS[0] if place == len(lines) else _GREY
        heights = np.log10(np.maximum(values, floor))
        _plot(axes, ([*range(1, len(values) + 1)], heights.tolist()), color=color, label=label)
    axes.set(xlabel=xlabel, ylabel="relative standard deviation")
    low, high = axes.get_ylim()
    axes.set_ylim(np.floor(low), np.ceil(high))
    axes.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.yaxis.set_major_formatter(lambda power, _: f"{10**power:g}")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _svg(axes)


def map_chart(points: Sequence[Sequence[float]], labels: Sequence[int]) -> str:
    """Draw a t-SNE map, or the first two coordinates if there are too few distinct points."""
    places = np.array(points)
    places = np.pad(places, ((0, 0), (0, 1)))
    if len(np.unique(places, axis=0)) >= _FEWEST_FOR_TSNE:
        from sklearn.manifold import TSNE  # slow to import

        tsne = TSNE(perplexity=min(30, len(places) / 4), max_iter=400, random_state=0)
        places = tsne.fit_transform(places)
    axes = _axes("", (6, 4.5))
    axes.figure.subplots_adjust(0, 0, 1, 1)
    for label in np.unique(labels):
        x, y = places[np.equal(labels, label), :2].T
        axes.plot(x, y, "o", color=COLORS[label], markersize=4.5, markeredgewidth=0, alpha=0.85)
    axes.set_axis_off()
    return _svg(axes)
