"""SimCLR's normalised, temperature-scaled cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.distributed import gather_rows, rank
from crl_lightning.errors import require
from crl_lightning.losses.precision import loss_space
from crl_lightning.losses.tiles import sum_over_tiles


def nt_xent(embeddings: Tensor, temperature: float, gather: bool = True) -> Tensor:
    """Return the mean over anchors i of -log(exp(s(i, i+) / T) / sum_{j != i} exp(s(i, j) / T)).

    `embeddings` is [2, N, D]: two views of N images; s is cosine similarity. With `gather`, j
    runs over every rank's views and the result is the mean over this rank's anchors.
    """
    require(
        embeddings.ndim == 3 and len(embeddings) == 2,
        f"NT-Xent takes two views, [2, N, D], not {list(embeddings.shape)}.",
    )
    with torch.autocast(embeddings.device.type, enabled=False):
        anchors = loss_space(embeddings, normalize=True).flatten(0, 1)
        candidates = gather_rows(anchors) if gather else anchors
        first = rank() * len(anchors) if gather else 0
        own = torch.arange(first, first + len(anchors), device=anchors.device)
        twins = own.roll(embeddings.shape[1])

        def tile_loss(logits: Tensor, row: int) -> Tensor:
            # The softmax gives a masked entry no gradient, so autograd need not know of the mask.
            logits.detach().diagonal(first + row).fill_(-torch.inf)
            return F.cross_entropy(logits, twins[row : row + len(logits)], reduction="sum")

        return sum_over_tiles(tile_loss, anchors / temperature, candidates) / len(anchors)
