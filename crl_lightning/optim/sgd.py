"""Stochastic gradient descent with momentum."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.sgd import sgd

from crl_lightning.optim.grouped import GroupedOptimizer


class SGD(GroupedOptimizer):
    """Fused SGD. Unlike torch's, its velocities start at zero even if fp16 skips the first step."""

    velocity_name = "momentum_buffer"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        **defaults: Any,
    ) -> None:
        defaults |= {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        self.descend(weights, gradients, group, group["weight_decay"])

    def descend(
        self, weights: list[Tensor], slopes: Sequence[Tensor], group: dict[str, Any], decay: float
    ) -> None:
        """Add `slopes` and the weight decay to the velocities, and update the weights with them."""
        sgd(
            weights,
            list(slopes),
            [*self.kept(self.velocity_name, weights)],
            fused=True,
            found_inf=self.overflow,
            weight_decay=decay,
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
