"""Every kind of source, as a `Listing`."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from braceexpand import braceexpand
from torch.utils.data import Dataset

from crl_lightning.data.sources import named
from crl_lightning.data.sources.arrays import ARRAY_SUFFIXES, list_arrays
from crl_lightning.data.sources.datasets import list_dataset
from crl_lightning.data.sources.folder import count_suffixes, files_in, is_image, list_folder
from crl_lightning.data.sources.listing import Listing
from crl_lightning.data.sources.manifest import read_manifest
from crl_lightning.data.sources.parts import Parts
from crl_lightning.data.sources.shards import is_shard, list_shards
from crl_lightning.data.sources.tables import TABLE_SUFFIXES, key_column
from crl_lightning.data.sources.texts import (
    LINES_SUFFIXES,
    is_document,
    list_text_folder,
    list_text_rows,
)
from crl_lightning.errors import UserError, require
from crl_lightning.imports import OBJECT, object_name

Source = Parts | str | os.PathLike[str] | Dataset[Any] | Mapping[str, Dataset[Any]]
_TEXTS_AN_IMAGE = 10
_KINDS = "a folder of images or texts, or a .csv, .tsv, .jsonl, .npz, .npy or .tar file"


def is_path(source: object) -> bool:
    """Return whether a source is given by name, and not as a Python object."""
    return isinstance(source.base if isinstance(source, Parts) else source, str | os.PathLike)


def name_of(source: Source) -> str:
    """Return a name for the source that holds from any working directory."""
    if isinstance(source, Parts):
        return name_of(source.base)
    if not isinstance(source, str | os.PathLike):
        return object_name(source)
    name = os.fspath(source)
    require(name, f"The path of the data is empty. Give {_KINDS}.")
    if name.startswith(named.TORCHVISION):
        return named.full_name(name)
    if name == named.DIGITS or name.startswith(OBJECT):
        return name
    return os.path.abspath(os.path.expanduser(name))


def list_source(source: Source, encoding: str | None = None, literal: bool = False) -> Listing:
    """List a source's items. `encoding` is that of its texts and tables.

    A run of checkpoint format 5 or earlier resumes on a `literal` reading, as it began: with only
    the plain names of splits and columns, and no label tables, masks or groups in folders.
    """
    try:
        "a".encode(encoding or "utf-8")
    except LookupError as error:
        raise UserError(f"Unknown encoding {encoding}. Use one such as utf-8 or cp1252.") from error
    if not isinstance(source, Parts):
        return _list(source, encoding, literal)
    apart = [name_of(part) for part in source.held_out.values()]
    require(
        name_of(source) not in apart or not is_path(source),
        "--val and --test must not be the labelled data itself.",
    )
    apart = [file for name in apart for file in (_expand(name) if is_shard(name) else [name])]
    base = _list(source.base, encoding, literal, apart)
    return source.listing(base, lambda part: _list(part, encoding, literal))


def _list(
    source: Source, encoding: str | None, literal: bool, apart: Sequence[str] = ()
) -> Listing:
    """List one source, without the folders and shards that are read `apart`."""
    name = name_of(source)
    if not is_path(source):
        return list_dataset(name, source)
    require(
        not name.startswith(OBJECT),
        f"The data was a Python object, {name.removeprefix(OBJECT)}. "
        "Pass it again in the Python API, or give --data.",
    )
    if name == named.DIGITS:
        return named.list_digits()
    if name.startswith(named.TORCHVISION):
        return named.list_torchvision(name)
    path = Path(name)
    if path.is_dir():
        path, files = files_in(path, apart)
        documents, images = (sum(map(kind, files)) for kind in (is_document, is_image))
        shards = [] if images else list(filter(is_shard, files))
        rivals = max(count_suffixes(f for f in files if not is_document(f)).values(), default=0)
        # Annotations come one to an image, and notes come alone.
        if not shards and documents > max(_TEXTS_AN_IMAGE * images, bool(rivals), rivals - 1):
            return list_text_folder(path, files, encoding, literal)
        if shards:
            return list_shards(name, path, shards, literal)
        return list_folder(path, files, encoding, literal)
    if is_shard(name):
        matches = _expand(name)
        inside = tuple(os.path.join(place, "") for place in apart)
        matches = [m for m in matches if not os.path.join(m, "").startswith(inside)] or matches
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        shards = [os.path.relpath(match, root) for match in matches]
        return list_shards(name, Path(root), shards, literal)
    require(path.exists(), f"{path} does not exist. Give {_KINDS}.")
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return list_arrays(path)
    if path.suffix.lower() in LINES_SUFFIXES:
        return list_text_rows(path, encoding, literal)
    require(path.suffix.lower() in TABLE_SUFFIXES, f"{path} is not {_KINDS}. Give one of those.")
    reader = list_text_rows if key_column(path, encoding) == "text" else read_manifest
    return reader(path, encoding, literal)


def _expand(pattern: str) -> list[str]:
    """Return the files of `shard-{000..099}.tar` or `shard-*.tar`."""
    if os.path.exists(pattern):
        return [pattern]
    try:
        parts = braceexpand(pattern, escape=False)
    except ValueError as error:
        raise UserError(f"{pattern} does not exist, and its braces do not match.") from error
    matches = []
    for part in parts:
        found = [part] if os.path.exists(part) else sorted(glob.glob(part))
        require(found, f"{part} does not exist. Correct the path of the shards.")
        matches += found
    return list(dict.fromkeys(matches))
