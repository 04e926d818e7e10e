"""SimCLR's normalised, temperature-scaled cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.distributed import gather_rows, rank
from crl_lightning.errors import require
from crl_lightning.losses.precision import loss_space


def nt_xent(embeddings: Tensor, temperature: float, gather: bool = True) -> Tensor:
    """The mean over anchors i of -log(exp(s(i, i+) / T) / sum over j != i of exp(s(i, j) / T)).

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
        logits = (anchors / temperature) @ candidates.T
        logits.diagonal(first).fill_(-torch.inf)
        own = torch.arange(first, first + len(anchors), device=anchors.device)
        return F.cross_entropy(logits, own.roll(embeddings.shape[1]))
