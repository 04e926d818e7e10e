"""Muon for an encoder's matrices and convolutions, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from crl_lightning.optim.grouped import GroupedOptimizer

ADAMW_SHARE = 0.03  # of the learning rate
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # from Jordan et al. (2024)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of matrices [N, A, B] near 1, by Newton-Schulz iterations."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


class Muon(GroupedOptimizer):
    """Steps along the orthogonalised Nesterov momentum (Jordan et al., 2024).

    A convolution is a matrix with a row for each filter. Groups whose `orthogonal` is false use
    AdamW, at `ADAMW_SHARE` of their learning rate. The orthogonalisation runs in `dtype`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        # `fused` has torch load the step counts onto the device.
        super().__init__(params, {**defaults, "orthogonal": True, "fused": True})
        self.dtype = dtype

    def update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        (self._muon if group["orthogonal"] else self._adamw)(weights, gradients, group)

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        averages, lr = self.kept("exp_avg", weights), group["lr"]
        taken: Any = 1.0
        if (overflow := self.overflow) is not None:  # then the averages stay, and the step is zero
            taken, finite = 1 - overflow, overflow == 0
            gradients = [
                new.where(finite, old) for new, old in zip(gradients, averages, strict=True)
            ]
        torch.foreach.lerp_(averages, gradients, 1 - group["momentum"])
        directions = torch.foreach.lerp(gradients, averages, group["momentum"])
        torch.foreach.mul_(weights, 1 - lr * group["weight_decay"] * taken)
        alike = defaultdict[torch.Size, list[tuple[Tensor, Tensor]]](list)
        for weight, direction in zip(weights, directions, strict=True):
            # The order of the columns does not matter, so use that of a channels-last weight.
            alike[weight.shape].append((weight.movedim(1, -1), direction.movedim(1, -1)))
        for pairs in alike.values():
            stacked = torch.stack([direction for _, direction in pairs]).to(self.dtype)
            steps = orthogonalize(stacked.flatten(2)) * taken
            gain = max(1, steps.shape[1] / steps.shape[2]) ** 0.5
            for (weight, _), step in zip(pairs, steps.reshape(stacked.shape), strict=True):
                weight.sub_(step, alpha=lr * gain)

    def _adamw(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight]["step"] = weight.new_zeros((), dtype=torch.float32)
        adamw(
            weights,
            gradients,
            self.kept("exp_avg", weights),
            self.kept("exp_avg_sq", weights),
            [],
            self.kept("step", weights),
            fused=True,
            found_inf=self.overflow,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.999,
            lr=ADAMW_SHARE * group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
