"""Anybody's `.npz` file of embeddings, read as a catalogue that has no pixels."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data.catalog import UNLABELED, Catalog, Groups, index_names
from crl_lightning.data.images import Images
from crl_lightning.data.listing import SPLIT_NAMES, Declared, canonical
from crl_lightning.data.scan import content_hash
from crl_lightning.errors import UserError, require

MAX_WIDTH, MAX_MAGNITUDE = 8192, 1e30
_NAMES = ("embeddings", "labels", "classes", "positives", "groups", "split", "paths")


class EmbeddingFile(NamedTuple):
    """`values` [N, D] and, if the file has them, each row's second view and its name."""

    values: Tensor
    positives: Tensor | None
    catalog: Catalog
    names: np.ndarray | None


def read_embeddings(path: Path, normalize: bool = False) -> EmbeddingFile:
    """Read and check the file."""
    arrays = _arrays(path)
    values = _matrix(path, "embeddings", arrays["embeddings"], normalize)
    count, positives = len(values), None
    if "positives" in arrays:
        positives = _matrix(path, "positives", arrays["positives"], normalize)
        require(
            positives.shape == values.shape,
            f"{path}: positives is {list(positives.shape)} and embeddings {list(values.shape)}. "
            "Give one second view for each row.",
        )

    def column(name: str) -> np.ndarray:
        array = arrays.get(name, np.full(count, ""))
        require(
            array.shape in ((count,), (count, 1)),
            f"{path} has {count:,} embeddings, and {name} of shape {list(array.shape)}. "
            "Give one value for each row.",
        )
        return array.ravel()

    labels, classes = _labels(path, column("labels"), arrays.get("classes"))
    ids, group_names = _categories(path, "groups", column("groups"))
    grouped = np.flatnonzero(ids != UNLABELED)
    catalog = Catalog(
        name=str(path),
        images=Images(path.parent, None, np.zeros((count, 2), np.int32), None),
        hashes=_hashes(values.numpy(), labels),
        labels=labels,
        classes=classes,
        splits=_splits(path, column("split")),
        groups=Groups(grouped, ids[grouped], group_names),
    )
    return EmbeddingFile(values, positives, catalog, column("paths") if "paths" in arrays else None)


def _hashes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Equal rows are copies of one example. If their labels differ, the encoder merged them."""
    hashes = np.array([content_hash((row + 0).tobytes()) for row in values])  # -0.0 + 0 is 0.0
    _, first, value = np.unique(hashes, return_index=True, return_inverse=True)
    for row in np.flatnonzero(np.isin(value, value[labels != labels[first][value]])).tolist():
        hashes[row] = content_hash(row.to_bytes(9))  # nine bytes, as no row of floats has
    return hashes


def _arrays(path: Path) -> dict[str, np.ndarray]:
    require(path.is_file(), f"{path} is not a file. Give --embeddings an .npz file.")
    cure = "Save it with numpy.savez(file, embeddings=..., labels=...)."
    arrays, name = {}, ""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            require(
                "embeddings" in file,
                f"{path} has no embeddings array, only {file.files[:6]}. {cure}",
            )
            unknown = [name for name in file.files if name not in _NAMES]
            require(
                "labels" in file or not unknown,
                f"{path} has no labels array, but has {unknown[:6]}. Name the labels `labels`, "
                "or save the embeddings alone to measure only their health.",
            )
            for name in (name for name in _NAMES if name in file):
                arrays[name] = np.asarray(file[name])
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path}: {name} is a pickled array, and reading it could run code. Save numbers "
                f"or text instead, as in numpy.array(list({name}))."
            ) from error
        raise UserError(f"{path} is damaged, or is not an .npz file. {cure}") from error
    return arrays


def _matrix(path: Path, name: str, array: np.ndarray, normalize: bool) -> Tensor:
    if array.ndim > 2 and set(array.shape[2:]) == {1}:  # a pooled feature map
        array = array.reshape(array.shape[:2])
    require(
        array.ndim == 2 and array.dtype.kind in "fiub" and len(array) > 1 and array.shape[1],
        f"{path}: {name} is {array.dtype.name} of shape {list(array.shape)}. "
        "Give real numbers of shape [N, D], with two rows or more.",
    )
    require(
        array.shape[1] <= MAX_WIDTH,
        f"{path}: {name} has {array.shape[1]:,} columns. Reduce them to {MAX_WIDTH:,} or fewer.",
    )
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    array = np.ascontiguousarray(array, np.float32 if single else np.float64)
    bad = np.flatnonzero(~(np.maximum(array.max(axis=1), -array.min(axis=1)) <= MAX_MAGNITUDE))
    require(
        not len(bad),
        f"{path}: {len(bad):,} row(s) of {name} hold NaN, infinity or values beyond "
        f"{MAX_MAGNITUDE:g}, such as rows {bad[:5].tolist()}. Remove them, or check the encoder.",
    )
    values = torch.from_numpy(array)
    if normalize:
        lengths = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64)
        values = values / lengths.where(lengths > 0, 1).to(values.dtype)
    return values


def _categories(path: Path, name: str, column: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the sorted names. An empty name is none."""
    kind = column.dtype.kind
    require(
        kind in "iubSU"
        or (kind == "f" and (np.isfinite(column) & (column == column.round())).all()),
        f"{path}: {name} must be whole numbers or text, with no NaN. Convert or remove the rest.",
    )
    distinct, places = np.unique(column, return_inverse=True)
    if kind not in "SU":
        return places, [str(int(value)) for value in distinct.tolist()]
    texts = np.char.decode(distinct, errors="backslashreplace") if kind == "S" else distinct
    indices, names = index_names([canonical(text.strip()) for text in texts.tolist()])
    return indices[places], names


def _labels(
    path: Path, column: np.ndarray, classes: np.ndarray | None
) -> tuple[np.ndarray, list[str]]:
    """With `classes`, as `crl embed` writes them, numbers index it and -1 is no label."""
    if classes is None or column.dtype.kind not in "iu":
        return _categories(path, "labels", column)
    require(
        classes.ndim == 1
        and len(np.unique(classes)) == len(classes) > int(column.max())
        and int(column.min()) >= UNLABELED,
        f"{path}: labels must be indices into classes, which must name each class once. "
        "Correct or remove classes.",
    )
    indices, names = _categories(path, "classes", classes)
    labels = np.append(indices, UNLABELED)[column]
    present = np.setdiff1d(labels, [UNLABELED])
    labels = np.where(labels == UNLABELED, UNLABELED, np.searchsorted(present, labels))
    return labels, [names[index] for index in present]


def _splits(path: Path, column: np.ndarray) -> np.ndarray:
    indices, names = _categories(path, "split", column)
    unknown = [name for name in names if name.lower() not in SPLIT_NAMES]
    require(not unknown, f"{path}: split holds {unknown[:5]}; use train, val or test.")
    return np.array([*(SPLIT_NAMES[name.lower()] for name in names), Declared.TRAIN])[indices]
