"""Sources of text: folders of .txt files, and tables or JSON Lines with a `text` field."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from crl_lightning.data.decoding import cache
from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.folder import count_suffixes
from crl_lightning.data.sources.layouts import interpret
from crl_lightning.data.sources.listing import (
    Groups,
    Items,
    Listing,
    Names,
    canonical,
    group_from,
    label_from,
    name_from,
)
from crl_lightning.data.sources.tables import (
    LONGEST_CELL,
    SPLIT_ALIASES,
    names_a_split,
    opened,
    records,
    split_named,
)
from crl_lightning.errors import UserError, require

LINES_SUFFIXES = (".jsonl", ".ndjson")
_IN_MEMORY_BYTES = 2**25
_NOTICE = re.compile(r"(readme|licen[cs]e|copying)\.txt", re.IGNORECASE)
Records = Iterator[tuple[int, Iterable[str]]]


class TextItems(Items):
    """Random access to a source's documents."""

    holds_text = True

    def text(self, index: int) -> str:
        """Return a document's text. It may raise anything."""
        raise NotImplementedError


class _TextFiles(Files, TextItems):
    def __init__(self, root: Path, paths: Iterable[str], encoding: str | None) -> None:
        super().__init__(root, paths)
        self.encoding = encoding or "utf-8"

    def text(self, index: int) -> str:
        path = Path(self.path(index))
        if not path.is_file():  # a pipe or a device might never end
            raise ValueError("not a file")
        if path.stat().st_size > LONGEST_CELL:
            raise ValueError(f"over the limit of {LONGEST_CELL // 2**20} MiB")
        try:
            return path.read_text(self.encoding)
        except UnicodeError as error:
            raise ValueError(f"not {self.encoding}") from error


class _Rows(TextItems):
    """A table's texts, one after another, in memory or in a temporary file of the cache."""

    def __init__(
        self, content: bytes | cache.Mapped, starts: np.ndarray, lines: np.ndarray
    ) -> None:
        self._content, self._starts, self._lines = content, starts, lines

    def __len__(self) -> int:
        return len(self._lines)

    def text(self, index: int) -> str:
        content = self._content if isinstance(self._content, bytes) else self._content.array
        return bytes(content[slice(*self._starts[index : index + 2])]).decode()

    def name(self, index: int) -> str:
        return f"line {self._lines[index]}"


def is_document(path: str) -> bool:
    """Return whether a file in a folder is one of its texts."""
    return path.lower().endswith(".txt") and not _NOTICE.fullmatch(os.path.basename(path))


def list_text_folder(
    root: Path, files: Sequence[str], encoding: str | None, literal: bool
) -> Listing:
    """List the documents among `files`, with folders as labels and splits."""
    paths = list(filter(is_document, files))
    labels, splits, groups, doubt = interpret(paths, literal)
    others = count_suffixes(file for file in files if not is_document(file))
    items, grouped = _TextFiles(root, paths, encoding), Groups.of(Names.of(groups))
    return Listing(items, Names.of(labels), splits, grouped, others, True, doubt)


def list_text_rows(file: Path, encoding: str | None, literal: bool) -> Listing:
    """List a document for each row of a table, or each line of JSON."""
    read = _json_lines if file.suffix.lower() in LINES_SUFFIXES else records
    starts, lines, labels, groups, splits = [0], [], [], [], []
    size = file.stat().st_size
    file.open("rb").close()  # or the cache would be blamed if it cannot be read
    path = cache.until_exit(str(file), size) if size > _IN_MEMORY_BYTES else None
    with (
        cache.writing() if path else nullcontext(),
        path.open("wb") if path else io.BytesIO() as copy,
    ):
        for line, (text, label, group, split) in read(file, encoding, literal):
            starts.append(starts[-1] + copy.write(text.encode(errors="surrogatepass")))
            lines.append(line)
            labels.append(canonical(label) if literal else label_from(label))
            groups.append(canonical(group))
            splits.append(split_named(split, file, line))
        kept = copy.getvalue() if isinstance(copy, io.BytesIO) else b""
    require(starts[-1], f"{file} holds no text. Fill in its text field.")
    content = cache.Mapped(path, 0, np.dtype(np.uint8), (starts[-1],)) if path else kept
    items = _Rows(content, np.array(starts), np.array(lines))
    return Listing(items, Names.of(labels), np.array(splits), Groups.of(Names.of(groups)))


def _json_lines(file: Path, encoding: str | None, literal: bool) -> Records:
    with opened(file, encoding) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = {name.strip().lower(): value for name, value in json.loads(line).items()}
                text, label = fields["text"], fields.get("label")
            except (ValueError, AttributeError, KeyError, RecursionError) as error:
                raise UserError(
                    f"{file}, line {number} is not a JSON object with a text field. Give one "
                    'document a line, as in {"text": "...", "label": "..."}.'
                ) from error
            require(
                isinstance(text, str | None) and not isinstance(label, list | dict),
                f"{file}, line {number}: text must be a string, and label one string or number.",
            )
            require(
                len(text or "") <= LONGEST_CELL,
                f"{file}, line {number} has over {LONGEST_CELL:,} characters. Cut it into parts.",
            )
            require(
                literal or not isinstance(label, float) or label != label or label.is_integer(),
                f"{file}, line {number}: the label {label} is not a class. Use a whole number or "
                "a name.",
            )
            split = str(fields.get("split") or "").strip()
            if not literal and "split" not in fields:
                cells = (str(fields.get(name) or "").strip() for name in SPLIT_ALIASES)
                split = next(filter(names_a_split, cells), "")
            yield number, (text or "", name_from(label), group_from(fields.get("group")), split)
