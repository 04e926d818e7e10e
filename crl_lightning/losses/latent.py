"""The losses of the latent-class model (Arora et al., 2019)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.distributed import gather_rows, rank
from crl_lightning.errors import require
from crl_lightning.losses.precision import loss_space
from crl_lightning.losses.tiles import sum_over_tiles

LossName = Literal["logistic", "hinge"]


def margin_loss(margins: Tensor, loss: LossName) -> Tensor:
    """Return ln(1 + sum_i exp(-v_i)) or max(0, 1 - min_i v_i) of margins v: [..., k] -> [...]."""
    require(loss in ("logistic", "hinge"), f"The loss is {loss}; use logistic or hinge.")
    if loss == "hinge":
        return F.relu(1 - margins.amin(dim=-1))
    return -F.logsigmoid(-torch.logsumexp(-margins, dim=-1))


def latent_class_loss(
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float,
    loss: LossName = "logistic",
    normalize: bool = True,
    gather: bool = True,
) -> Tensor:
    """Return the mean `margin_loss` of v_i = f(x) . (mean f(x+) - mean f(x_i-)) / T.

    The inner means are over a block of b examples. Shapes: `anchors` [N, D], `positives` [b, N, D],
    `negatives` [k, b, N, D]. Without `negatives`, the other anchors' positive blocks are used, from
    every rank if `gather`. Negatives of the anchor's own class are kept, as the model requires.
    """
    with torch.autocast(anchors.device.type, enabled=False):
        anchors = loss_space(anchors, normalize) / temperature
        positive = loss_space(positives, normalize).mean(dim=0)
        if negatives is not None:
            own_score = (anchors * positive).sum(dim=-1, keepdim=True)
            blocks = loss_space(negatives, normalize).mean(dim=1)
            return margin_loss(own_score - torch.einsum("nd,knd->nk", anchors, blocks), loss).mean()

        blocks = gather_rows(positive) if gather else positive
        require(len(blocks) > 1, "In-batch negatives need a batch of 2 or more.")
        first = rank() * len(anchors) if gather else 0

        def tile_loss(scores: Tensor, row: int) -> Tensor:
            margins = scores.diagonal(first + row)[:, None] - scores
            margins.diagonal(first + row).fill_(torch.inf)
            return margin_loss(margins, loss).sum()

        return sum_over_tiles(tile_loss, anchors, blocks) / len(anchors)
