"""Tables of labels that published data sets keep beside their images."""

import csv
import json
import logging
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from crl_lightning.data.sources.listing import label_from
from crl_lightning.data.sources.tables import opened
from crl_lightning.errors import UserError, brief

log = logging.getLogger(__name__)

Rows = Iterator[tuple[str, list[Any]]]  # an image's path or name, and its labels


def _named_cells(lines: TextIO) -> Iterator[dict[str, str]]:
    return csv.DictReader(lines, restval="", skipinitialspace=True)


def _imagenet(lines: TextIO) -> Rows:
    """Read ImageNet's table, in which each box is a class and four numbers."""
    for row in _named_cells(lines):
        yield row["ImageId"], row["PredictionString"].split()[:1]


def _tiny_imagenet(lines: TextIO) -> Rows:
    for name, *cells in filter(None, map(str.split, lines)):
        yield name, cells[:1]


def _hugging_face(rows: Iterator[dict[str, Any]]) -> Rows:
    """Read Hugging Face's metadata. Rows without `file_name` and `label` are ignored."""
    for row in rows:
        if "file_name" in row and "label" in row:
            label = row["label"]
            yield row["file_name"], label if isinstance(label, list) else [label]


def _roboflow(lines: TextIO) -> Rows:
    """Read Roboflow's table, in which a column for each class holds 0 or 1."""
    for row in _named_cells(lines):
        marked = (name for name, cell in row.items() if name != "filename" and float(cell))
        yield row["filename"], [name for name in marked if name != "Unlabeled"]


# Each table's name, its reader, and whether it gives names without their folder and suffix.
_TABLES: dict[str, tuple[Callable[[TextIO], Rows], bool]] = {
    "LOC_val_solution.csv": (_imagenet, True),
    "val_annotations.txt": (_tiny_imagenet, True),
    "metadata.csv": (lambda lines: _hugging_face(_named_cells(lines)), False),
    "metadata.jsonl": (
        lambda lines: _hugging_face(map(json.loads, filter(str.strip, lines))),
        False,
    ),
    "_classes.csv": (_roboflow, False),
}


def is_label_table(path: str) -> bool:
    """Return whether a file has the name of a known table of labels."""
    return posixpath.basename(path) in _TABLES


def table_labels(
    root: Path, tables: Sequence[str], images: Sequence[str], encoding: str | None
) -> dict[str, str]:
    """Return the label of each of the `images` that one of the `tables` lists. "" is none."""
    found: dict[str, str] = {}
    for table in tables:
        folder, name = posixpath.split(table)
        read, by_stem = _TABLES[name]
        with opened(root / table, encoding) as lines:
            try:
                rows = {str(key): {*map(label_from, labels)} - {""} for key, labels in read(lines)}
            except UnicodeError:
                raise  # `opened` explains it
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(
                    f"{root / table} cannot be read as a table of labels ({brief(error)}). "
                    "Correct it, or give it another name."
                ) from error
        if any(len(labels) > 1 for labels in rows.values()):
            log.warning("Ignoring %s, which gives several labels for an image.", root / table)
            continue
        named = {key.replace("\\", "/"): "".join(labels) for key, labels in rows.items()}
        if by_stem:
            named = {_stem(key): label for key, label in named.items()}
            below = (image for image in images if image.startswith(posixpath.join(folder, "")))
            found |= {image: named[stem] for image in below if (stem := _stem(image)) in named}
        else:
            found |= {posixpath.normpath(posixpath.join(folder, k)): v for k, v in named.items()}
    return found


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]
