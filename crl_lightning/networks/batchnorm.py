"""BatchNorm over the batches of all ranks, on CPUs and GPUs alike.

torch's own layer runs only on GPUs, makes the host wait, and breaks a compiled graph. This one
takes one collective in each direction, and never reads a value on the host.
"""

import logging
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from crl_lightning._compat import AnyShapeBatchNorm, BatchNorm, batch_norm_gradients
from crl_lightning.distributed import rank

log = logging.getLogger(__name__)


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    """Return the module's BatchNorm layers, of every kind."""
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm)]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and mean square in float64, in which they can be subtracted."""
    if x.dtype.itemsize > 2:
        # Each example is reduced alone, so that rounding does not depend on the rank's share.
        rows = x[..., None]
        variances, means = torch.var_mean(rows, [*range(2, rows.ndim)], correction=0)
    elif torch.compiler.is_compiling():
        variances, means = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
    else:  # this kernel, which the compiler does not know, needs no float32 copy of the input
        unused = x.new_zeros(2, x.shape[1], dtype=torch.float32)  # they set the results' type
        means, variances = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
    means = means.double().view(-1, x.shape[1])
    return means.mean(dim=0), (variances + means * means).mean(dim=0)


def _global_statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean and biased variance over all ranks, and its number of values."""
    mean, square = _moments(x)
    sums = _summed(torch.stack([mean, square, torch.ones_like(mean)]) * (x.numel() // x.shape[1]))
    mean, square = sums[:2] / sums[2]
    dtype = torch.promote_types(x.dtype, torch.float32)
    return mean.to(dtype), (square - mean * mean).clamp(min=0).to(dtype), sums[2].to(dtype)


def _summed(own: Tensor) -> Tensor:
    """Add the other ranks' tensors to `own`, in a way that the compiler can trace."""
    if dist.is_initialized():
        dist.all_reduce(own)
    return own


class _Normalize(torch.autograd.Function):
    """Normalises by given statistics. The backward pass accounts for their dependence on `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps = eps
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        direct, of_weight, of_bias = batch_norm_gradients(
            gradient, x, weight, mean, variance, inverse, ctx.eps
        )
        sums = _summed(torch.stack([of_weight, of_bias]))
        # What flows back through the statistics is linear in the normalised input.
        slope, offset = sums * (-weight * inverse / count)
        of_x = direct + F.batch_norm(x, mean, variance, slope, offset, eps=ctx.eps)
        return of_x, of_weight, of_bias, None, None, None, None  # DDP averages the last two


class SynchronizedBatchNorm(AnyShapeBatchNorm):
    """BatchNorm that trains with the statistics of all ranks' batches together."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        mean, variance, count = _global_statistics(input.detach())
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        weight = torch.ones_like(mean) if self.weight is None else self.weight.to(mean.dtype)
        bias = torch.zeros_like(mean) if self.bias is None else self.bias.to(mean.dtype)
        return _Normalize.apply(input, weight, bias, mean, variance, count, self.eps)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        seen = self.get_buffer("num_batches_tracked").add_(1)
        for name, latest in (("running_mean", mean), ("running_var", variance)):
            running = self.get_buffer(name)
            share = 1 / seen.to(running.dtype) if self.momentum is None else self.momentum
            running.lerp_(latest.to(running.dtype), share)


class SynchronizedBatchNormAct(SynchronizedBatchNorm):
    """A synchronised form of timm's BatchNorm, which includes dropout and an activation."""

    drop: nn.Module
    act: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


_REPLACEMENTS = {
    BatchNorm.forward.__qualname__: SynchronizedBatchNorm,
    "SyncBatchNorm.forward": SynchronizedBatchNorm,
    "BatchNormAct2d.forward": SynchronizedBatchNormAct,
    "SyncBatchNormAct.forward": SynchronizedBatchNormAct,
}


def synchronize_batch_norms(module: nn.Module) -> dict[nn.Module, type]:
    """Change the class of the module's BatchNorm layers, and return each one's earlier class.

    The layers stay the same objects, with their weights, hooks and modes.
    """
    before: dict[nn.Module, type] = {}
    for layer in batch_norms(module):
        # By name, since timm is slow to import.
        if replacement := _REPLACEMENTS.get(type(layer).forward.__qualname__):
            before[layer], layer.__class__ = type(layer), replacement
        elif layer.training and not isinstance(layer, SynchronizedBatchNorm) and rank() == 0:
            log.warning(
                "%s has a forward method of its own, so it is not synchronised: each process "
                "normalises its own share of the batch.",
                type(layer).__name__,
            )
    return before
