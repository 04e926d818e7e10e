"""The loss of quick-thoughts (Logeswaran and Lee, 2018)."""

import torch
from torch import Tensor

from crl_lightning.distributed import gather_rows, mean_over_ranks, rank
from crl_lightning.losses.precision import loss_space
from crl_lightning.losses.tiles import sum_over_tiles


def neighbor_loss(
    embeddings: Tensor, present: Tensor, temperature: float, gather: bool = True
) -> Tensor:
    """Return each sentence's cross-entropy over all others, with its neighbours as the target.

    `embeddings` [S, N, D] are N runs of consecutive sentences, of which two or more are `present`
    [S, N]. Scores are cosines over T. With `gather`, the others are those of every rank. The mean
    of the ranks' results is the mean over all their sentences.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        units, weights = loss_space(embeddings, normalize=True), present.flatten().float()
        linked = present[1:].float()  # whether a sentence has a next one
        none = torch.zeros_like(linked[:1])
        degrees = (torch.cat([linked, none]) + torch.cat([none, linked])).clamp(min=1)
        shares = linked * (1 / degrees[:-1] + 1 / degrees[1:])
        rewards = ((units[:-1] * units[1:]).sum(dim=2) * shares).sum() / temperature

        anchors = units.flatten(0, 1)
        candidates, real = (gather_rows(t) if gather else t for t in (anchors, weights))
        first, absent = rank() * len(anchors) if gather else 0, real.log()

        def tile_loss(logits: Tensor, row: int) -> Tensor:
            logits = logits + absent
            logits.diagonal(first + row).fill_(-torch.inf)
            return (logits.logsumexp(dim=1) * weights[row : row + len(logits)]).sum()

        totals = sum_over_tiles(tile_loss, anchors / temperature, candidates)
        return (totals - rewards) / mean_over_ranks(weights.sum())
