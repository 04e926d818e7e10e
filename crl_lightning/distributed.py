"""Collective operations that also work in a single process."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crl_lightning.devices import Later

FLAG_LAG = {"cpu": 0, "cuda": 1}


def world_size() -> int:
    """Return the number of processes that train together."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """Return this process's index in the process group, or 0 if there is none."""
    return dist.get_rank() if dist.is_initialized() else 0


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        joined = local.new_empty(world_size(), *local.shape)
        dist.all_gather(list(joined.unbind()), local.contiguous())
        return joined.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on these rows, so their gradient is the sum over ranks.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(world_size())[rank()]


def gather_rows(local: Tensor) -> Tensor:
    """Join every rank's [N, ...] into [world * N, ...] in rank order, keeping gradients.

    With each rank taking the mean loss of its own rows, DDP's averaged gradient equals that of
    one process on the joined batch.
    """
    return _Gather.apply(local) if world_size() > 1 else local


def gather_objects[T](local: T) -> list[T]:
    """Return every rank's value, in rank order. Their sizes may differ."""
    gathered = [local] * world_size()
    if world_size() > 1:
        dist.all_gather_object(gathered, local)
    return gathered


def sum_over_ranks(local: Tensor) -> Tensor:
    """Return the elementwise sum over ranks, without gradients. `local` may be on the CPU."""
    if world_size() == 1:
        return local.detach()
    device = "cuda" if local.is_cpu and dist.get_backend() == "nccl" else local.device
    total = local.detach().to(device, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total)
    return total.to(local.device)


def mean_over_ranks(local: Tensor) -> Tensor:
    """Return the elementwise mean over ranks, without gradients."""
    return sum_over_ranks(local) / world_size()


def max_over_ranks(local: int, device: torch.device) -> int:
    """Return the largest of the ranks' numbers, or whether any rank's flag is set."""
    return int(_largest(local, device) if world_size() > 1 else local)


def _largest(local: int, device: torch.device) -> Tensor:
    largest = torch.full((), int(local), device=device)  # `torch.tensor` would wait for a GPU
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest


class SharedFlag:
    """A `max_over_ranks` for every step. On GPUs it answers one call late, to avoid waiting."""

    def __init__(self) -> None:
        self._answers = deque[Later]()

    def poll(self, local: int, device: torch.device) -> int:
        """Return the largest `local` of any rank. Every rank must call this."""
        if world_size() == 1:
            return int(local)
        self._answers.append(Later(_largest(local, device)))
        ready = len(self._answers) > FLAG_LAG.get(device.type, 0)
        return int(self._answers.popleft().get()) if ready else 0


def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor, in place, with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=0)
