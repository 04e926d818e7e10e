"""The LARS optimiser."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from crl_lightning.optim.sgd import SGD


class LARS(SGD):
    """SGD with momentum and layer-wise adaptive learning rates (You et al., 2017).

    With u = gradient + weight_decay * w, a step follows u * r, where r = trust * |w| / |u|. Where
    either norm is zero, or the group's `adaptive` is false, it follows u itself. With `clip_trust`,
    r is min(r / lr, 1), so that no layer's learning rate exceeds the global one.
    """

    velocity_name = "velocity"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 0.001,
        clip_trust: bool = False,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, trust=trust, adaptive=True)
        self.clip_trust = clip_trust

    def update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        updates = torch.foreach.add(gradients, weights, alpha=group["weight_decay"])
        if group["adaptive"]:
            of_weights, of_updates = (
                torch.stack(torch.foreach.norm(t)) for t in (weights, updates)
            )
            ratios = group["trust"] * of_weights / of_updates
            if self.clip_trust:
                ratios = (ratios / group["lr"]).clamp(max=1)
            ratios = ratios.where((of_weights > 0) & (of_updates > 0), 1.0)
            torch.foreach.mul_(updates, ratios.unbind())
        self.descend(weights, updates, group, decay=0.0)
