"""The theory's bounds for a method's embedding of held-out features."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from crl_lightning.evaluation.features import Features
from crl_lightning.losses import LossName
from crl_lightning.networks import Encoder, evaluating
from crl_lightning.theory import binary_bounds

_CHUNK = 4096


@runtime_checkable
class Representation(Protocol):
    """All that scoring and callbacks know of a method."""

    encoder: Encoder
    temperature: float
    loss: LossName

    def project(self, features: Tensor) -> Tensor:
        """Encoder features [N, D] -> the embeddings that the loss compares."""

    def buffers(self) -> Iterator[Tensor]: ...


def bound_scores(method: Representation, features: Features, tuples: int) -> dict[str, float]:
    """`bound/...` on same-class pairs, over the classes with two examples; empty if under two."""
    features = features.select(torch.bincount(features.labels)[features.labels] > 1)
    if len(features.labels.unique()) < 2:
        return {}
    assert isinstance(method, nn.Module)
    with evaluating(method):
        chunks = features.values.to(method.encoder.mean.device).split(_CHUNK)
        embeddings = torch.cat([method.project(chunk) for chunk in chunks])
    bounds = binary_bounds(
        embeddings, features.labels, method.temperature, loss=method.loss, tuples=tuples
    )
    return {f"bound/{name}": value for name, value in bounds.items()}
