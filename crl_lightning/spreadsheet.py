"""CSV that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?![\d.]*$)")


def as_text(cell: str) -> str:
    """A spreadsheet would run a name that looks like a formula."""
    return "'" + cell if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """The rows in UTF-8. A file's name keeps its own bytes."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")
