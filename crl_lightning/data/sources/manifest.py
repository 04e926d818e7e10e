"""CSV and TSV files with a `path` column, and optionally `label`, `group` and `split`."""

import csv
import json
import os
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

import numpy as np

from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.listing import (
    SPLIT_NAMES,
    Declared,
    Groups,
    Listing,
    Names,
    canonical,
)
from crl_lightning.errors import UserError, require

MANIFEST_SUFFIXES = (".csv", ".tsv")
_COLUMNS = ("path", "label", "group", "split")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_SPLITS = {name: int(split) for name, split in {"": Declared.TRAIN, **SPLIT_NAMES}.items()}


def read_manifest(file: Path) -> Listing:
    """One image for each distinct path. Rows that repeat a path put it in further groups."""
    rows: dict[str, int] = {}
    labels: list[str] = []
    splits, members, groups = [], [], []
    for line, (path, label, group, split_name) in _records(file):
        split = _SPLITS.get(split_name.lower())
        if split is None:
            raise UserError(
                f"{file}, line {line}: the split is {split_name!r}; use train, val or test."
            )
        if not path:
            raise UserError(f"{file}, line {line} has no path. Fill it in or delete the row.")
        path, label = os.path.normpath(path.replace("\\", "/")), canonical(label)
        row = rows.setdefault(path, len(rows))
        if row == len(labels):
            labels.append(label)
            splits.append(split)
        elif label and labels[row] not in ("", label):
            raise UserError(
                f"{file}, line {line}: {path} is labelled both {labels[row]!r} and "
                f"{label!r}. Give it one label; the group column takes several."
            )
        else:
            labels[row], splits[row] = label or labels[row], max(splits[row], split)
        if group:
            members.append(row)
            groups.append(canonical(group))
    return Listing(
        Files(file.parent, rows),
        Names.of(labels),
        np.array(splits, np.int64),
        Groups(np.array(members, np.int64), *Names.of(groups)),
    )


def _records(file: Path) -> Iterator[tuple[int, Iterator[str]]]:
    """Each non-blank row's line number and its cells in the order of `_COLUMNS`."""
    with file.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))  # UTF-8, 16 or 32, marked or not
    try:
        with file.open(encoding=encoding, newline="") as text:
            skipped, delimiter, header = _find_header(text, file)
            width, blanks = len(header), [""] * len(header)
            pick = itemgetter(*(header.index(name) if name in header else -1 for name in _COLUMNS))
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                line = skipped + reader.line_num
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise UserError(
                        f"{file}, line {line} has more cells than the header. "
                        f"Put quotes around values that contain {delimiter!r}."
                    )
                if "".join(cells).strip():
                    yield line, map(str.strip, pick(cells + blanks))
    except UnicodeDecodeError as error:
        raise UserError(
            f"{file} is not UTF-8 or UTF-16 text, so its accents are ambiguous. "
            "Save it as CSV UTF-8."
        ) from error
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV: {error}. Check its quotes.") from error


def _find_header(lines: Iterator[str], file: Path) -> tuple[int, str, list[str]]:
    """Consume `lines` up to the header; return their number, the delimiter and the column names."""
    for number, line in zip(range(1, _HEADER_SEARCH_LINES + 1), lines, strict=False):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if "path" in header:
                for name in _COLUMNS:
                    require(header.count(name) < 2, f"{file} has two {name} columns. Keep one.")
                return number, delimiter, header
    raise UserError(
        f"{file} has no `path` column. Start it with a header such as path,label,group."
    )
