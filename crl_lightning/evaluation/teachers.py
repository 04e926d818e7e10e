"""The models that students learn from, as sources of features."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.embeddings import EmbeddingFile
from crl_lightning.errors import require
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.feature_cache import FeatureCache
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.networks import Encoder
from crl_lightning.networks.weights import weights_digest


class Teacher:
    """Gives the features of a source's rows. `head` turns them into logits, if it classifies."""

    name: str
    origin: str  # identifies it on any machine, wherever its files are
    head: LinearHead | None = None

    @property
    def width(self) -> int:
        """The number of features."""
        raise NotImplementedError

    @property
    def key(self) -> str:
        """A hash that changes with the features."""
        raise NotImplementedError

    def lacks(self, data_index: DataIndex, rows: np.ndarray) -> np.ndarray:
        """Return those of the `rows` for which it has no features."""
        return rows[:0]

    def features(self, data_index: DataIndex, rows: np.ndarray, device: Device) -> Features:
        """Return the features of `rows`. Every rank must call this."""
        raise NotImplementedError


@dataclass
class EncoderTeacher(Teacher):
    """An encoder that runs once for each input, and whose features are kept in the cache."""

    encoder: Encoder
    name: str = "an encoder"
    origin: str = ""
    head: LinearHead | None = None

    def __post_init__(self) -> None:
        self.encoder.requires_grad_(False).eval()

    def __str__(self) -> str:
        return f"{self.name}, {self.encoder.form}"

    @property
    def width(self) -> int:
        return self.encoder.width

    @cached_property
    def key(self) -> str:
        # Arguments such as the kind of pooling change the features but no weight.
        encoder, built = (
            self.encoder,
            getattr(self.encoder, "built_from", type(self.encoder.backbone)),
        )
        return hashlib.sha256(
            repr([weights_digest(encoder), encoder.form, built]).encode()
        ).hexdigest()

    def features(self, data_index: DataIndex, rows: np.ndarray, device: Device) -> Features:
        with device.precision():
            kind = device.device.type
            precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        cached = FeatureCache(f"{self.key} {precision}", data_index, rows)
        features = device.extract(self.encoder.to(device.device), data_index, rows, saved=cached)
        self.encoder.cpu()  # which leaves the device's memory to the student
        return features


@dataclass
class FileTeacher(Teacher):
    """A file of embeddings, whose rows are matched to the data by their paths."""

    name: str
    file: EmbeddingFile

    def __post_init__(self) -> None:
        require(
            self.file.names is not None and self.file.names.dtype.kind in "SU",
            f"{self.name} has no array `paths` of text, by which a teacher's embeddings are "
            "matched to the data. Add one, or make the file with crl embed.",
        )
        self.origin = hashlib.sha256(self.file.data_index.contents.tobytes()).hexdigest()

    def __str__(self) -> str:
        return f"{self.name}, {len(self.file.values):,} embeddings"

    @property
    def width(self) -> int:
        return self.file.values.shape[1]

    @property
    def key(self) -> str:
        return self.origin

    def places(self, data_index: DataIndex) -> np.ndarray:
        """Return the file's row for each row of the data, or -1 where it has none.

        Relative paths start at the data, at the folder that holds it, or at the file's folder.
        """
        names = [os.fsdecode(name) for name in np.asarray(self.file.names).tolist()]
        paths = [data_index.inputs.path(row) for row in range(len(data_index))]
        readings = []
        for base in (data_index.name, Path(data_index.name).parent, Path(self.name).parent):
            known = {os.path.normpath(os.path.join(base, n)): i for i, n in enumerate(names) if n}
            require(
                len(known) == sum(map(bool, names)),
                f"{self.name} has several embeddings for one path. Keep one of each.",
            )
            readings.append(np.array([known.get(path or "", -1) for path in paths]))
        return max(readings, key=lambda places: (places >= 0).sum())

    def lacks(self, data_index: DataIndex, rows: np.ndarray) -> np.ndarray:
        return rows[self.places(data_index)[rows] < 0]

    def features(self, data_index: DataIndex, rows: np.ndarray, device: Device) -> Features:
        values = self.file.values[self.places(data_index)[rows]].float()
        return Features(values, torch.from_numpy(data_index.labels[rows]), torch.from_numpy(rows))
