"""Spreading one-off work over the cores that this process may use."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

T = TypeVar("T")
MAX_WORKERS = 16


def _let_collectives_settle() -> None:
    if torch.distributed.is_initialized():
        time.sleep(0.02)


# These Pythons can deadlock a worker forked while another thread enters the interpreter (CPython's
# gh-112275), as gloo's threads do just after a collective.
if sys.version_info < (3, 11, 10) and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_collectives_settle)


def cores_per_rank() -> int:
    """This process's share of the node's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // local_ranks())


def local_ranks() -> int:
    """How many training processes share this node."""
    slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) // int(os.environ.get("SLURM_NNODES", 1))
    return int(os.environ.get("LOCAL_WORLD_SIZE", max(1, slurm)))


def loader(dataset: Any, workers: int, **options: Any) -> DataLoader[Any]:
    """A loader of ready-made batches, which leaves torch's global random stream alone."""
    return DataLoader(
        dataset, batch_size=None, num_workers=workers, generator=torch.Generator(), **options
    )


def parallel_map(function: Callable[[Any], T], chunks: Sequence[Any]) -> Iterator[T]:
    """`function` of each chunk, in order, in worker processes when there is enough to share."""
    workers = min(cores_per_rank(), MAX_WORKERS, len(chunks) // 2)
    return iter(loader(chunks, workers if workers > 1 else 0, collate_fn=function))


def decoding_workers(accelerator: str) -> int:
    """Loader processes for one rank. On a CPU, the model needs most of the cores."""
    cores = cores_per_rank()
    return min(MAX_WORKERS, max(1, cores // 4 if accelerator == "cpu" else cores - 1))
