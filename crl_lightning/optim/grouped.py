"""An optimiser that updates a group's parameters together, in few kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class GroupedOptimizer(Optimizer):
    """A subclass defines `update`, which must change nothing at an `overflow`."""

    _step_supports_amp_scaling = True  # so fp16's scaler leaves the skipping to it, and never waits

    @property
    def overflow(self) -> Tensor | None:
        """In fp16: 1 if this step's gradients are not finite, and otherwise 0, on the device."""
        return getattr(self, "found_inf", None)

    def update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        """Change the `weights` of a group that have gradients."""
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
        if (scale := getattr(self, "grad_scale", None)) is not None:  # nobody has unscaled them
            torch._foreach_div_(gradients, scale)
        return gradients

    def kept(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        """Each weight's state of that `name`, which starts as zeros."""
        for weight in weights:
            if self.state[weight].get(name) is None:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]
