"""All that scoring and callbacks know of a method."""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from crl_lightning.errors import Diverged
from crl_lightning.evaluation.features import Features
from crl_lightning.losses import LossName
from crl_lightning.networks import Encoder, evaluating

DEFAULT_NEGATIVES = 510  # for bounds where no loss says how many: SimCLR's at the default batch
_CHUNK = 4096


class Contrast(NamedTuple):
    """An anchor's negatives in the loss: so many `images`, each in `views` views.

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
    """`norm_limit` is the longest that an embedding can be, where that is known in advance."""

    encoder: Encoder
    temperature: float
    loss: LossName
    norm_limit: float | None
    warmup_steps: int

    def project(self, features: Tensor) -> Tensor:
        """Encoder features [N, D] -> the embeddings that the loss compares."""

    def contrast(self, batch_size: int, ranks: int) -> Contrast | None:
        """The negatives at this global batch; None if the loss has none."""


def embed_features(method: Representation, features: Tensor) -> Tensor:
    """`project` in eval mode and fp32, for features [..., D]. The result is on the CPU."""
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
