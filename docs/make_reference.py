"""Write reference.md from the config dataclasses, the methods' docstrings and the glossary.

python docs/make_reference.py
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import docstring_parser

import crl_lightning as crl
from crl_lightning.cli import COMMANDS
from crl_lightning.config.schema import ENCODER_SETTINGS, PLUGINS, FromRunConfig
from crl_lightning.methods import METHODS
from crl_lightning.reporting import glossary

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference of flags and metrics

`python docs/make_reference.py` writes this page from the code, so edit the docstrings and not
the page. Each flag is also a YAML key and a Python keyword. An empty default is null, which most
flags [fill in from the data and the machine](training.md#defaults)."""
METRICS = """## Metrics

Names are the same in `metrics.csv`, `summary.json` and every logger.
[Monitoring](monitoring.md#metric-names) explains their prefixes and suffixes, and has the metrics
of training itself. [Bounds and certificates](bounds.md) has the mathematics."""
# The parser adds these flags by hand, so no docstring describes them.
EXTRA_HELP = {
    "method": "A [method](#methods) or a class path; by default simclr, or a fine-tuned run's own.",
    **dict.fromkeys(PLUGINS, "See [callbacks and loggers](python.md#callbacks-and-loggers)."),
}


class Flag(NamedTuple):
    """One row of a table of flags."""

    name: str
    default: str
    meaning: str


def descriptions(owner: Callable[..., Any]) -> dict[str, str]:
    """Return what the docstrings of a function, or of a class and its bases, say of arguments."""
    owners = reversed(owner.__mro__) if isinstance(owner, type) else [owner]
    return {
        argument.arg_name: " ".join((argument.description or "").split())
        for each in owners
        for argument in docstring_parser.parse(each.__doc__ or "").params
    }


def choices(annotation: Any) -> list[str]:
    """Return the values of a `Literal`, which may be part of a union."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for part in get_args(annotation) for value in choices(part)]


def as_yaml(value: Any) -> str:
    """Return a default as users write it, or nothing if it is null or empty."""
    if isinstance(value, tuple):
        value = [round(number, 2) for number in value]
    if isinstance(value, str):
        return f"`{value}`"
    return f"`{json.dumps(value)}`" if isinstance(value, int | float | list) else ""


def flags_of(owner: Callable[..., Any], prefix: str = "", skip: str = "") -> Iterator[Flag]:
    """Yield a flag for each argument of a class or a function, apart from those in `skip`."""
    texts = descriptions(owner) | EXTRA_HELP
    for name, argument in inspect.signature(owner).parameters.items():
        if is_dataclass(argument.annotation) or name in skip.split():
            continue
        meaning, values = texts[name], choices(argument.annotation)
        if any(value not in meaning for value in values):
            meaning += f" Values: {', '.join(values)}."
        yield Flag(f"`--{prefix}{name}`", as_yaml(argument.default), meaning)


def table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |".replace("|  |", "| |") for line in lines)


def without_repeats(owners: Mapping[str, list[Flag]]) -> Iterator[tuple[str, list[str]]]:
    """Yield each owner's paragraphs. A flag that an earlier owner has too is only named."""
    first_owner: dict[Flag, str] = {}
    for owner, flags in owners.items():
        by_owner = defaultdict(list)
        for flag in flags:
            by_owner[first_owner.setdefault(flag, owner)].append(flag)
        own = by_owner.pop(owner, [])
        paragraphs = [table(("Flag", "Default", "Meaning"), own)] if own else []
        for other, shared in by_owner.items():
            paragraphs.append(f"As for {other}: {', '.join(flag.name for flag in shared)}.")
        yield owner, paragraphs


def commands_and_sections() -> Iterator[str]:
    """Yield the flags of each command, and then once those of each dotted section."""
    commands, about, sections, users = {}, {}, {}, defaultdict(list)
    for command, summary in COMMANDS.items():
        title, schema = f"`crl {command}`", getattr(crl, f"{command.title()}Config", None)
        about[title] = f"{summary[0].upper()}{summary[1:]}."
        if command == "inspect":
            commands[title] = []
            about[title] += " It takes the flags of `crl pretrain`."
        elif schema is None:
            function = getattr(crl, command)
            commands[title] = list(flags_of(function, skip="run runs encoder settings"))
            if "settings" in inspect.signature(function).parameters:
                shared = flags_of(FromRunConfig, skip="run")
                commands[title] += [f for f in shared if f.name.strip("`-") in ENCODER_SETTINGS]
        else:
            commands[title] = list(flags_of(schema, skip="run"))
            for name, section in vars(schema()).items():
                if is_dataclass(section):
                    sections.setdefault(name, type(section))
                    users[name].append(f"`{command}`")
    yield "## Commands"
    for title, paragraphs in without_repeats(commands):
        yield from (f"### {title}", about[title], *paragraphs)
    yield "## Sections"
    first_name: dict[type, str] = {}
    for name, section in sections.items():
        yield from (f"### `{name}`", f"For {', '.join(users[name])}.")
        if first_name.setdefault(section, name) == name:
            yield table(("Flag", "Default", "Meaning"), list(flags_of(section, f"{name}.")))
        else:
            yield f"It has the flags of `{first_name[section]}`."


def methods() -> Iterator[str]:
    yield "## Methods"
    flags = {
        f"`{name}`": list(flags_of(method, "method.", skip="encoder optimizer"))
        for name, method in METHODS.items()
    }
    for title, paragraphs in without_repeats(flags):
        summary = docstring_parser.parse(METHODS[title.strip("`")].__doc__ or "").short_description
        yield from (f"### {title}", str(summary), *paragraphs)


def metrics() -> Iterator[str]:
    yield METRICS
    bounds = (glossary.PAIRS, glossary.ALL_CLASSES, glossary.BREAKDOWN, glossary.VIEWS)
    groups = [
        ("Scores", "", glossary.FROZEN_SCORES),
        ("Health", "health/", glossary.HEALTH),
        *((f"Bounds: {each.title.lower()}", "bound/", each.rows) for each in bounds),
        ("Certificates", "certificate/", glossary.CERTIFICATES),
    ]
    for title, prefix, meanings in groups:
        rows = [(f"`{prefix}{name}`", text) for name, text in meanings.items()]
        yield from (f"### {title}", table(("Metric", "Meaning"), rows))


def page() -> str:
    """Return the whole page as Markdown."""
    return "\n\n".join([INTRODUCTION, *commands_and_sections(), *methods(), *metrics()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
