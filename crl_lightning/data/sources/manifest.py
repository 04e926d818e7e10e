"""CSV and TSV files with a `path` column, and optionally `label`, `group` and `split`."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.listing import Groups, Listing, Names, canonical, label_from
from crl_lightning.data.sources.tables import records, split_named
from crl_lightning.errors import UserError
from crl_lightning.spreadsheet import from_text


def read_manifest(file: Path, encoding: str | None = None, literal: bool = False) -> Listing:
    """List one image for each distinct path. Rows that repeat a path add it to more groups."""
    rows: dict[str, int] = {}
    labels: list[str] = []
    splits, members, groups = [], [], []
    for line, (path, label, group, split_name) in records(file, encoding, literal):
        split = split_named(split_name, file, line)
        if not path:
            raise UserError(f"{file}, line {line} has no path. Fill it in or delete the row.")
        path = os.path.normpath(path.replace("\\", "/"))
        path = path if literal else _as_stored(file.parent, path)
        label = canonical(label) if literal else label_from(from_text(label))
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


def _as_stored(root: Path, path: str) -> str:
    """Return the spelling that exists. macOS writes an accent apart from its letter."""
    if path.isascii():
        return path
    spellings = path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
    return next((each for each in spellings if os.path.lexists(root / each)), path)
