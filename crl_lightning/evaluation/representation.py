"""The interface through which evaluation and callbacks use a method."""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from crl_lightning.errors import Diverged
from crl_lightning.evaluation.features import Features
from crl_lightning.losses import LossName
from crl_lightning.networks import Encoder, evaluating

DEFAULT_NEGATIVES = 510  # SimCLR's at the default batch size, for losses without negatives
_CHUNK = 4096


class Contrast(NamedTuple):
    """An anchor's negatives in the loss: a number of `images`, each in `views` views.

    `of_views` says that the positive is another view of the anchor's own image.
    """

    images: int = 1
    views: int = 1
    of_views: bool = False

    @property
    def k(self) -> int:
        """The number of negatives."""
        return self.images * self.views


class Representation(Protocol):
    """A method that embeds features. `norm_limit` is the largest norm, if known in advance."""

    encoder: Encoder
    temperature: float
    loss: LossName
    norm_limit: float | None
    warmup_steps: int

    def project(self, features: Tensor) -> Tensor:
        """Return the embeddings that the loss compares, from encoder features [N, D]."""

    def contrast(self, batch_size: int, ranks: int) -> Contrast | None:
        """Return the negatives at this global batch size, or None if the loss has none."""


def embed_features(method: Representation, features: Tensor) -> Tensor:
    """Return the embeddings of features [..., D] on the CPU, computed in eval mode and fp32."""
    with (
        evaluating(cast(nn.Module, method)),
        torch.autocast(method.encoder.device.type, enabled=False),
    ):
        chunks = features.flatten(0, -2).split(_CHUNK)
        parts = [method.project(chunk.to(method.encoder.device)).cpu() for chunk in chunks]
    return torch.cat(parts).unflatten(0, features.shape[:-1])


def embed_all(method: Representation, features: Features) -> Tensor:
    """Return the embeddings of all the entries of `features`. Every rank must call this."""
    embeddings = features.joined(embed_features(method, features.values))
    if not embeddings.isfinite().all():
        raise Diverged("the embeddings are")
    return embeddings
