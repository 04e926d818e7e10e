"""What the report shows of the data itself: points for a map, nearest neighbours and views."""

import base64
import io
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.images import central_square
from crl_lightning.data.sources.listing import UNLABELED
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import UserError
from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.features import Features
from crl_lightning.networks.encoder import to_uint8

MAP_POINTS, MAP_CLASSES, _MAP_DIMENSIONS = 600, 10, 20
QUERIES, NEIGHBORS, VIEWED = 8, 6, 8
_LARGEST_SIDE, _SMALLEST_JPEG, _EXCERPT = 96, 48, 140


def _encode(pixels: np.ndarray) -> str:
    """Return a thumbnail as the end of a data URL, such as "png;base64,..."."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    kind = "png" if image.width < _SMALLEST_JPEG else "jpeg"
    image.save(file, kind)
    return f"{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Gallery:
    """Turns an evaluation into plain data. `names` are shown for rows without files."""

    def __init__(self, names: np.ndarray | None = None) -> None:
        self._names = names
        self._thumbnails: dict[tuple[str, int], str] = {}

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        data_index = evaluation.data_index
        # Sorted by content, so that every evaluation and every run shows the same examples.
        order = np.unique(data_index.hashes[evaluation.features.rows.numpy()], return_index=True)[1]
        features = evaluation.features.select(torch.from_numpy(order))
        features = features._replace(values=F.normalize(features.values - features.values.mean(0)))
        shown: dict[str, Any] = {
            "map": _map(features, data_index),
            "neighbors": self._neighbors(features, data_index),
        }
        if evaluation.filled:
            shown["filled"] = evaluation.filled
        if isinstance(evaluation.views, list):
            shown["sentences"] = evaluation.views[:VIEWED]
        elif evaluation.views is not None:
            pixels = to_uint8(evaluation.views[:, :VIEWED]).transpose(0, 1).numpy()
            shown["views"] = [[_encode(view) for view in example] for example in pixels]
        if (pictures := evaluation.reconstructions) is not None:
            columns = to_uint8(pictures.images).transpose(0, 1).numpy()
            shown["reconstructions"] = [[_encode(image) for image in column] for column in columns]
            shown["caption"] = pictures.caption
        return shown

    def _neighbors(self, features: Features, data_index: DataIndex) -> list[list[dict[str, Any]]]:
        firsts = np.unique(features.labels.numpy(), return_index=True)[1][:QUERIES].tolist()
        queries = list(dict.fromkeys([*firsts, *range(len(features.rows))[:QUERIES]]))[:QUERIES]
        similarity = features.values[queries] @ features.values.T
        similarity[range(len(queries)), queries] = torch.inf  # each query heads its own row
        nearest = similarity.topk(min(1 + NEIGHBORS, len(features.rows))).indices
        return [
            [self.card(data_index, row) for row in rows] for rows in features.rows[nearest].tolist()
        ]

    def card(self, data_index: DataIndex, row: int) -> dict[str, Any]:
        """Return an example's label and name, and its thumbnail or its first words."""
        inputs, label = data_index.inputs, data_index.labels[row]
        name = inputs.name(row) if self._names is None else str(self._names[row])
        card = {"label": "" if label == UNLABELED else data_index.classes[label], "name": name}
        if isinstance(inputs, Documents):
            with suppress(UserError):
                card["text"] = " ".join(inputs.text(row)[:_EXCERPT].split())
            return card
        images = data_index.images
        if side := min(int(images.sizes[row].min()), _LARGEST_SIDE):
            with suppress(UserError):  # a deleted file must not end a run that has cached it
                if (key := (data_index.name, row)) not in self._thumbnails:
                    pixels = images.open(row, (side, side))
                    self._thumbnails[key] = _encode(central_square(pixels, side))
                card["image"] = self._thumbnails[key]
        return card


def _map(features: Features, data_index: DataIndex) -> dict[str, Any]:
    """Return the points of the commonest classes, in their leading principal components."""
    labels, counts = features.labels.unique(return_counts=True)
    shown = labels[counts.argsort(descending=True, stable=True)[:MAP_CLASSES]].sort().values
    features = features.select(torch.isin(features.labels, shown).nonzero()[:MAP_POINTS, 0])
    return {
        "points": _principal(features.values.double()).round(decimals=4).tolist(),
        "labels": torch.searchsorted(shown, features.labels).tolist(),
        "classes": ["" if label == UNLABELED else data_index.classes[label] for label in shown],
    }


def _principal(values: Tensor) -> Tensor:
    values = values - values.mean(dim=0)
    variances, coordinates = torch.linalg.eigh(values @ values.T)
    return (coordinates * variances.clamp(min=0).sqrt()).flip(1)[:, :_MAP_DIMENSIONS]
