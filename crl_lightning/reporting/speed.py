"""Where a run's time went, and which setting would help."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PARTS = ("start", "first_step", "input", "views", "model", "monitoring", "saving", "scoring")
_WORTH_ADVICE = 0.15  # of the time of training
_WORTH_COMPILING = 240  # seconds; compiling takes about a minute, and saves a quarter


class Setup(NamedTuple):
    """What the advice depends on. `interval_flag` sets the steps between evaluations."""

    on_gpu: bool
    compiled: bool
    chunked: bool
    decodes: bool  # whether images are decoded again in each epoch
    interval_flag: str


def time_line(summary: Mapping[str, Any]) -> str | None:
    """Return a line with the seconds spent on each part of a run, or None if it did not train."""
    spent = {part: summary[key] for part in PARTS if (key := f"time/{part}_s") in summary}
    parts = (f"{part.replace('_', ' ')} {seconds:,.1f}" for part, seconds in spent.items())
    return f"{sum(spent.values()):,.0f} s: {', '.join(parts)}" if "model" in spent else None


def speed_advice(spent: Mapping[str, float], setup: Setup) -> str:
    """Return advice on the largest avoidable part of the training time, or else on the model."""
    avoidable = {part: spent[part] for part in ("input", "views", "monitoring", "saving")}
    total = sum(avoidable.values()) + spent["model"] + spent.get("first_step", 0)
    part = max(avoidable, key=avoidable.__getitem__)
    part = part if spent[part] >= _WORTH_ADVICE * total else "model"
    if part == "input":
        advice = "--trainer.cache, or more" if setup.decodes else "more"
        advice += " --trainer.workers if there are idle cores"
    elif part == "monitoring":
        advice = f"a larger {setup.interval_flag}"
    elif part == "saving":
        advice = "a larger --checkpoint.every_seconds, or an --out on a faster disk"
    elif part == "model" and setup.chunked:
        advice = "a --batch_size that needs no chunks"
    elif (
        not setup.compiled and spent[part] > _WORTH_COMPILING and (setup.on_gpu or part == "views")
    ):
        advice = "--trainer.compile"
    elif part == "views":
        advice = "a smaller --views.size"
    else:
        advice = f"a smaller --encoder or input, or {'more --devices' if setup.on_gpu else 'a GPU'}"
    return f"The {part} took {spent[part] / total:.0%} of training. To go faster, try {advice}."
