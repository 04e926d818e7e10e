"""The rows of a CSV or TSV file, as people save one."""

import csv
import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from crl_lightning.data.sources.splitnames import split_of_cell
from crl_lightning.errors import UserError, require

TABLE_SUFFIXES = (".csv", ".tsv")
LONGEST_CELL = 2**24
_KEYS, _OTHERS = ("path", "text"), ("label", "group", "split")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
SPLIT_ALIASES = ("set", "subset")
_FOOTERS = {"total", "totals", "grand total", "sum", "```"}
Rows = Iterator[tuple[int, tuple[str, ...]]]


_remembered_split = functools.lru_cache(split_of_cell)


def key_column(file: Path, encoding: str | None) -> str:
    """Return the table's main column: `path` if it lists files, or `text`."""
    with opened(file, encoding) as text:
        return _key(_find_header(text, file)[2])


def split_named(name: str, file: Path, line: int) -> int:
    """Return the `Declared` split that a cell names, and refuse an unknown one."""
    if (split := _remembered_split(name)) is None:
        raise UserError(f"{file}, line {line}: the split is {name!r}; use train, val or test.")
    return int(split)


@contextmanager
def opened(file: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a table as text. Without an `encoding`, UTF-8, 16 or 32 is detected."""
    with file.open("rb") as stream:
        found = json.detect_encoding(stream.read(4))
    limit = csv.field_size_limit(LONGEST_CELL)
    try:
        # A file that shows itself to be Unicode is so, whatever the other files are.
        with file.open(
            encoding=encoding if found == "utf-8" and encoding else found, newline=""
        ) as text:
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{file} is not {encoding or 'UTF-8 or UTF-16'} text, so its accents are ambiguous. "
            "Save it as CSV UTF-8, or give its --encoding."
        ) from error
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV: {error}. Check its quotes.") from error
    finally:
        csv.field_size_limit(limit)


def records(file: Path, encoding: str | None, literal: bool) -> Rows:
    """Yield each non-blank row's line number, and its path or text, label, group and split."""
    with opened(file, encoding) as text:
        header = _find_header(text, file)[2]
    label = "label" if literal or "label" in header else "class"
    # `set` may as well name a photo shoot, so it counts only if it holds a split.
    aliases = [] if literal or "split" in header else [n for n in SPLIT_ALIASES if n in header]
    holding = (
        name
        for name in aliases
        if any(names_a_split(cell) for _, (_, cell) in _cells(file, encoding, ("", name)))
    )
    rows = _cells(file, encoding, (_key(header), label, "group", next(holding, "split")))
    return rows if literal else _without_footer(rows)


def _without_footer(rows: Rows) -> Rows:
    """Leave out a spreadsheet's total and the end of a Markdown block, if they come last."""
    waiting = []
    for row in rows:
        waiting.append(row)
        if row[1][0].lower().rstrip(":") not in _FOOTERS:
            yield from waiting
            waiting.clear()


def names_a_split(value: str) -> bool:
    """Return whether a cell is filled in, with the name of a split."""
    return bool(value) and _remembered_split(value) is not None


def _cells(file: Path, encoding: str | None, names: Sequence[str]) -> Rows:
    with opened(file, encoding) as text:
        skipped, delimiter, header = _find_header(text, file)
        width, blanks = len(header), [""] * (len(header) + 1)
        pick = itemgetter(*(header.index(name) if name in header else -1 for name in names))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = skipped
        for cells in _rows(reader, skipped):
            first, line = line + 1, skipped + reader.line_num
            require(
                not (delimiter == "\t" and line > first and any("\t" in cell for cell in cells)),
                f"{file}, line {first} opens a quote that takes in the rows after it. Put such a "
                "cell in quotes and double its own, or use JSON Lines.",
            )
            if len(cells) > width and "".join(cells[width:]).strip():
                raise UserError(
                    f"{file}, line {line} has more cells than the header. "
                    f"Put quotes around values that contain {delimiter!r}."
                )
            if "".join(cells).strip():
                yield line, tuple(map(str.strip, pick(cells + blanks)))


def _rows(reader: Any, skipped: int) -> Iterator[list[str]]:
    try:
        yield from reader
    except csv.Error as error:
        raise csv.Error(f"{error}, at line {skipped + reader.line_num}") from error


def _key(header: Sequence[str]) -> str:
    return next((key for key in _KEYS if key in header), "")


def _find_header(lines: Iterator[str], file: Path) -> tuple[int, str, list[str]]:
    """Consume `lines` up to the header; return their number, the delimiter and the column names."""
    for number, line in zip(range(1, _HEADER_SEARCH_LINES + 1), lines, strict=False):
        for delimiter in "\t" * (file.suffix.lower() == ".tsv") + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if key := _key(header):
                for name in (key, *_OTHERS):
                    require(header.count(name) < 2, f"{file} has two {name} columns. Keep one.")
                return number, delimiter, header
    raise UserError(
        f"{file} has no `path` column, nor one of `text`. Start it with a header such as "
        "path,label,group."
    )
