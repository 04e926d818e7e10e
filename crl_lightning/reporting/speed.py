"""Where a run's time went, and which setting would help."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PARTS = ("start", "first_step", "input", "views", "model", "monitoring", "saving", "scoring")
_WORTH_ADVICE = 0.15  # of the time of training
_REPAYS_COMPILING = 240  # seconds, assuming that it takes a minute and saves a quarter


class Setup(NamedTuple):
    """What the advice depends on. `checks` is the flag that spaces the checks."""

    on_gpu: bool
    compiled: bool
    chunked: bool
    decodes: bool  # whether images are decoded again in each epoch
    checks: str


def time_line(summary: Mapping[str, Any]) -> str | None:
    """The parts that the summary has, in a line."""
    spent = {part: summary[key] for part in PARTS if (key := f"time/{part}_s") in summary}
    parts = (f"{part.replace('_', ' ')} {seconds:,.1f}" for part, seconds in spent.items())
    return f"{sum(spent.values()):,.0f} s: {', '.join(parts)}" if "model" in spent else None


def speed_advice(spent: Mapping[str, float], setup: Setup) -> str:
    """A sentence on the largest avoidable part of training, or else on the model."""
    avoidable = {part: spent[part] for part in ("input", "views", "monitoring", "saving")}
    total = sum(avoidable.values()) + spent["model"] + spent.get("first_step", 0)
    part = max(avoidable, key=avoidable.__getitem__)
    part = part if spent[part] >= _WORTH_ADVICE * total else "model"
    if part == "input":
        cure = "--trainer.cache, or more" if setup.decodes else "more"
        cure += " --trainer.workers if there are idle cores"
    elif part == "monitoring":
        cure = f"a larger {setup.checks}"
    elif part == "saving":
        cure = "a larger --checkpoint.every_seconds, or an --out on a faster disk"
    elif part == "model" and setup.chunked:
        cure = "a --batch_size that needs no chunks"
    elif (
        not setup.compiled and spent[part] > _REPAYS_COMPILING and (setup.on_gpu or part == "views")
    ):
        cure = "--trainer.compile"
    elif part == "views":
        cure = "a smaller --views.size"
    else:
        cure = f"a smaller --encoder or input, or {'more --devices' if setup.on_gpu else 'a GPU'}"
    return f"The {part} took {spent[part] / total:.0%} of training. To go faster, try {cure}."
