"""CSV and TSV files with a `path` column, and optionally `label`, `group` and `split`."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path

from crl_lightning.data.listing import SPLIT_NAMES, Declared, Listing, canonical
from crl_lightning.errors import UserError, require

MANIFEST_SUFFIXES = (".csv", ".tsv")
_COLUMNS = ("path", "label", "group", "split")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20


def read_manifest(file: Path) -> Listing:
    """One image for each distinct path. Rows that repeat a path put it in further groups."""
    listing = Listing(file.parent)
    rows: dict[str, int] = {}
    for line, (path, label, group, split_name) in _records(file):
        split = SPLIT_NAMES.get(split_name.lower()) if split_name else Declared.TRAIN
        if split is None:
            raise UserError(
                f"{file}, line {line}: the split is {split_name!r}; use train, val or test."
            )
        if not path:
            raise UserError(f"{file}, line {line} has no path. Fill it in or delete the row.")
        path = os.path.normpath(path.replace("\\", "/"))
        label, group = canonical(label), canonical(group)
        row = rows.get(path)
        if row is None:
            row = rows[path] = listing.add(path, label, split)
        elif label and listing.labels[row] not in ("", label):
            raise UserError(
                f"{file}, line {line}: {path} is labelled both {listing.labels[row]!r} and "
                f"{label!r}. Give it one label; the group column takes several."
            )
        else:
            listing.labels[row] = label or listing.labels[row]
            listing.splits[row] = max(listing.splits[row], split)
        if group:
            listing.members.append(row)
            listing.groups.append(group)
    return listing


def _records(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each non-blank row's line number and its cells in the order of `_COLUMNS`."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            skipped, delimiter, header = _find_header(text, file)
            places = [header.index(name) if name in header else None for name in _COLUMNS]
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                line = skipped + reader.line_num
                if any(cells[len(header) :]):
                    raise UserError(
                        f"{file}, line {line} has more cells than the header. "
                        f"Put quotes around values that contain {delimiter!r}."
                    )
                if any(cells):
                    cells += [""] * (len(header) - len(cells))
                    yield line, ["" if place is None else cells[place] for place in places]
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error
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
