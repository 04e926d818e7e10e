"""The base class of the methods that restore an image."""

from torch import Tensor

from crl_lightning.data.modules.supervised import COLORS_KEPT
from crl_lightning.evaluation.reconstruction import Reconstruction
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method


class Reconstructor(Method):
    """Trains on one view of each image, in its own colours. A subclass defines `reconstruct`."""

    views_per_image = 1
    default_views = COLORS_KEPT
    takes_smaller_views = False
    norm_limit = 1.0

    def reconstruct(self, images: Tensor, keys: Tensor) -> Reconstruction:
        """Corrupt `images` [N, 3, S, S] as `keys` [N] decide, and restore them."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        return loss_space(features, normalize=True)
