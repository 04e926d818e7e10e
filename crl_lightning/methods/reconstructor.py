"""What the methods that restore an image share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from crl_lightning.data.supervised import COLORS_KEPT
from crl_lightning.evaluation.reconstruction import Reconstruction
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method


class Reconstructor(Method):
    """One view of each image, in its own colours. A subclass defines `reconstruct` too."""

    views_per_image = 1
    default_views = COLORS_KEPT
    norm_limit = 1.0

    def reconstruct(self, images: Tensor, keys: Tensor) -> Reconstruction:
        """Corrupt `images` [N, 3, S, S] as `keys` [N] decide, and restore them."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        return loss_space(features, normalize=True)

    def mean_of(self, losses: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The mean of `losses(*inputs)` [N], in the encoder's chunks if it has any.

        `losses` may run twice, and must treat each image alone.
        """
        size = self.encoder.chunk_size
        if size is None:
            return losses(*inputs).mean()
        chunks = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        parts = [checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(parts).mean()
