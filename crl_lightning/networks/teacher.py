"""A teacher network whose weights are a moving average of its student's."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from crl_lightning.errors import require
from crl_lightning.networks.encoder import Encoder


class MomentumTeacher(nn.Module):
    """A copy of an encoder and its head that gets no gradients, and follows them by `update`.

    In training, its BatchNorm uses the statistics of its own batch.

    Args:
        encoder: The student's encoder.
        head: The student's head.
        momentum: The share of its weights that the teacher keeps in the first update. It rises to
            1 along a cosine.
    """

    def __init__(self, encoder: Encoder, head: nn.Module, momentum: float) -> None:
        super().__init__()
        require(0 <= momentum <= 1, f"method.momentum is {momentum}; use 0 to 1.")
        self.momentum = float(momentum)
        self.encoder, self.head = copy.deepcopy((encoder, head))
        self.requires_grad_(False)
        self._student = encoder, head  # in a tuple, so that they are not submodules

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Return the embeddings of `images` [N, 3, S, S], in chunks if the student uses chunks."""
        size = self._student[0].chunk_size or len(images)
        chunks = images.tensor_split(math.ceil(len(images) / size))
        return self.head(torch.cat([self.encoder(chunk) for chunk in chunks]))

    def update(self, progress: float) -> None:
        """Move the weights towards the student's. `progress` runs from 0 to 1 over training."""
        share = (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        student = [weight for module in self._student for weight in module.parameters()]
        get_ema_multi_avg_fn(1 - share)(list(self.parameters()), student, 0)
