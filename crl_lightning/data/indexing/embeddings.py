"""Reading an `.npz` file of embeddings as an index that has no pixels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data.decoding.cache import Mapped
from crl_lightning.data.decoding.on_disk import allocate, memory_limit
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.images import Images
from crl_lightning.data.indexing.scan import content_hash
from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.sources import npz
from crl_lightning.data.sources.columns import Columns
from crl_lightning.data.sources.listing import UNLABELED, Groups, Items
from crl_lightning.errors import require

MAX_WIDTH, MAX_MAGNITUDE = 8192, 1e30
UNUSED = "unused"  # the split of a row that may be neither fitted nor scored
_NAMES = ("embeddings", "labels", "classes", "positives", "groups", "split", "paths", "used_labels")


class EmbeddingFile(NamedTuple):
    """`values` [N, D] and, if the file has them, each row's second view and its name."""

    values: Tensor
    positives: Tensor | None
    data_index: DataIndex
    names: np.ndarray | None
    used_labels: bool


def read_embeddings(path: Path, normalize: bool = False) -> EmbeddingFile:
    """Read and check an `.npz` file of embeddings."""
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

    columns = Columns(path, arrays, count, "embeddings")
    if (unused := columns["split"] == UNUSED).any():
        arrays["split"] = np.where(unused, "", columns["split"])
    labels, name = columns.labels(), str(path)
    hashes = _hashes(values.numpy(), labels.ids)
    labels = labels._replace(ids=np.where(unused, UNLABELED, labels.ids))
    images = Images(Items(), np.arange(count), np.zeros((count, 2), np.int32), Ledger(name, count))
    groups = Groups.of(columns.names("groups"))
    data_index = DataIndex(name, images, hashes, hashes, hashes, *labels, columns.splits(), groups)
    names = columns["paths"] if "paths" in arrays else None
    return EmbeddingFile(
        values, positives, data_index, names, bool(np.any(arrays.get("used_labels")))
    )


def _hashes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Hash the rows, so that equal ones count as copies unless their labels differ."""
    hashes = np.array([content_hash((row + 0).tobytes()) for row in values])  # -0.0 + 0 is 0.0
    _, first, value = np.unique(hashes, return_index=True, return_inverse=True)
    for row in np.flatnonzero(np.isin(value, value[labels != labels[first][value]])).tolist():
        hashes[row] = content_hash(row.to_bytes(9))  # nine bytes, as no row of floats has
    return hashes


def _arrays(path: Path) -> dict[str, np.ndarray]:
    require(path.is_file(), f"{path} is not a file. Give --embeddings an .npz file.")
    advice = "Save it with numpy.savez(file, embeddings=..., labels=...)."
    with npz.open_npz(path, advice) as file:
        require(
            "embeddings" in file, f"{path} has no embeddings array, only {file.files[:6]}. {advice}"
        )
        unknown = [name for name in file.files if name not in _NAMES]
        require(
            "labels" in file or not unknown,
            f"{path} has no labels array, but has {unknown[:6]}. Name the labels `labels`, "
            "or save the embeddings alone to measure only their health.",
        )
        found = {
            n: npz.map_member(path, file, n, advice, memory_limit()) for n in _NAMES if n in file
        }
        return {name: a.array if isinstance(a, Mapped) else a for name, a in found.items()}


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
    kind = np.float32 if single else np.float64
    if array.dtype != kind or not array.flags.carray:  # such as one that is mapped from the file
        room = allocate(
            len(array), array.shape[1], dtype=torch.float32 if single else torch.float64
        ).numpy()
        room[:], array = array, room
    bad = np.flatnonzero(~(np.maximum(array.max(axis=1), -array.min(axis=1)) <= MAX_MAGNITUDE))
    require(
        not len(bad),
        f"{path}: {len(bad):,} row(s) of {name} hold NaN, infinity or values beyond "
        f"{MAX_MAGNITUDE:g}, such as rows {bad[:5].tolist()}. Remove them, or check the encoder.",
    )
    values = torch.from_numpy(array)
    if normalize:
        lengths = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64)
        values /= lengths.where(lengths > 0, 1).to(values.dtype)
    return values
