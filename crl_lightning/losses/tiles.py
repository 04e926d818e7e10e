"""Losses of all dot products between two sets, in memory that is linear in their sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

TILE_SCORES = {"cpu": 2**21, "cuda": 2**25}  # a CPU's tile stays in its cache
_FEWEST_ROWS = 128  # thinner products are slow
TileLoss = Callable[[Tensor, int], Tensor]


def sum_over_tiles(tile_loss: TileLoss, anchors: Tensor, candidates: Tensor) -> Tensor:
    """Sum `tile_loss(scores, first)` over blocks of rows of `anchors @ candidates.T`.

    `scores` is [rows, M] and starts at row `first`. The function may mask `scores.detach()` in
    place. With more than one tile, the result has a gradient but no second derivative.
    """
    budget = TILE_SCORES.get(anchors.device.type, TILE_SCORES["cuda"])
    rows = max(_FEWEST_ROWS, budget // len(candidates))
    if len(anchors) <= rows:
        return tile_loss(anchors @ candidates.T, 0)
    wanted = torch.is_grad_enabled() and (anchors.requires_grad or candidates.requires_grad)
    return _Tiles.apply(anchors, candidates, tile_loss, rows, wanted)


class _Tiles(torch.autograd.Function):
    """Takes each tile's gradient in the forward pass, so that no tile is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, anchors: Tensor, candidates: Tensor, tile_loss: TileLoss, rows: int, wanted: bool
    ) -> Tensor:
        total = anchors.new_zeros(())
        of_anchors, of_candidates = torch.zeros_like(anchors), torch.zeros_like(candidates)
        for first in range(0, len(anchors), rows):
            tile = anchors[first : first + rows]
            scores = (tile @ candidates.T).requires_grad_(wanted)
            with torch.enable_grad():
                loss = tile_loss(scores, first)
            total += loss
            if wanted:
                (slopes,) = torch.autograd.grad(loss, scores)
                of_anchors[first : first + rows] = slopes @ candidates
                of_candidates.addmm_(slopes.T, tile)
        ctx.save_for_backward(of_anchors, of_candidates)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * saved for saved in ctx.saved_tensors), None, None, None
