"""An optimiser that updates a group's parameters together, in few kernels."""

from typing import Any

import torch
from torch import Tensor

from crl_lightning._compat import UnscalingOptimizer


class GroupedOptimizer(UnscalingOptimizer):
    """A subclass defines `update`, which must change nothing when `overflow` is 1."""

    def update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        """Update the weights of one parameter group."""
        raise NotImplementedError

    def step(self, closure: Any = None) -> Any:
        """Evaluate `closure`, if any, and update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    self.update(weights, self._gradients(weights), group)
        return loss

    def _gradients(self, weights: list[Any]) -> list[Tensor]:
        gradients = [weight.grad for weight in weights]
        if (scale := self.loss_scale) is not None:
            torch.foreach.div_(gradients, scale)
        return gradients

    def kept(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        """Return each weight's optimiser state called `name`, which starts as zeros."""
        for weight in weights:
            if self.state[weight].get(name) is None:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]
