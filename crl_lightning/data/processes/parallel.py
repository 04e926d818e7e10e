"""Spreading work over the cores that this process may use."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.processes.progress import shown
from crl_lightning.data.processes.workers import worker_options, worthwhile_workers
from crl_lightning.slurm import slurm_step

if TYPE_CHECKING:  # the sources import this module
    from crl_lightning.data.sources.listing import Items

log = logging.getLogger(__name__)

MAX_WORKERS = 16
MEMORY_BUDGET = 2 * 2**30  # bytes of decoded pixels that one node keeps for one purpose
SHARED_MEMORY = "/dev/shm"
_BATCHES_PER_WORKER, _BATCHES_IN_USE = 2, 2
_MEMORY_LIMITS = {  # by the controller that /proc lists, in versions 2 and 1 of cgroups
    "": "sys/fs/cgroup{}/memory.max",
    "memory": "sys/fs/cgroup/memory{}/memory.limit_in_bytes",
}


def cores() -> int:
    """Return the number of the node's cores that this process may use."""
    return os.process_cpu_count() or 1


def cores_per_rank() -> int:
    """Return this process's share of the node's cores."""
    if "LOCAL_WORLD_SIZE" not in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))  # it may be bound to those
    return max(1, cores() // local_ranks())


def host_memory(root: Path = Path("/")) -> float:
    """Return the bytes of this machine, or the lowest limit of any cgroup that holds the process.

    A container limits the top group, and Slurm one further down. `root` holds `proc` and `sys`.
    """
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if name := _MEMORY_LIMITS.get(controllers):
                for level in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # there is no such level, or no limit
                        limits.append(int((root / name.format(level)).read_text()))
    return min(limits)


def local_ranks() -> int:
    """Return how many training processes share this node."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    step = slurm_step()
    return 1 if step is None else step.tasks // step.nodes


class BatchLoader[T](DataLoader[T]):
    """A loader of ready-made batches, each with a list of the images that it `skipped`.

    Those go to `ledger`. It leaves torch's global random stream alone. It waits for each batch
    within `waiting`.
    """

    waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    def __init__(self, dataset: Any, ledger: Ledger, num_workers: int = 0, **options: Any) -> None:
        options = {"batch_size": None, "generator": torch.Generator(), **options}
        super().__init__(dataset, **options | worker_options(num_workers))
        self.ledger = ledger

    def __iter__(self) -> Any:
        return self._noted(super().__iter__())

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.waiting():
                batch = next(batches, None)
            if batch is None:
                return
            self.ledger.add(batch.skipped)
            yield batch


def runs(count: int, most: int, costs: np.ndarray | None = None) -> list[range]:
    """Cut `range(count)` into parts of about `most` entries, or fewer where `costs` reach 1."""
    costs = np.maximum(1 / most, np.zeros(count) if costs is None else costs)
    starts = np.unique((np.cumsum(costs) - costs).astype(int), return_index=True)[1]
    return [range(*ends) for ends in pairwise([*starts.tolist(), count])]


def processes(items: Items | None = None, whole_node: bool = False) -> int:
    """Return how many processes may read `items`. Use `whole_node` if the other ranks wait."""
    if items is not None and not items.shareable:
        return 1
    return min(cores() if whole_node else cores_per_rank(), 2 * MAX_WORKERS)


def parallel_map[T](
    function: Callable[[Any], T],
    chunks: Sequence[Any],
    title: str,
    most: int,
    always_shown: bool = False,
) -> Iterator[T]:
    """Yield `function` of each chunk in order, in up to `most` processes if that is faster.

    Progress is shown under `title` if it takes long.
    """
    workers = min(most, worthwhile_workers(len(chunks)))
    results: DataLoader[T] = DataLoader(
        chunks,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=function,
        generator=torch.Generator(),
        **worker_options(workers if workers > 1 else 0),
    )
    return shown(iter(results), len(chunks), title, always_shown)


def decoding_workers(accelerator: str) -> int:
    """Return the number of loader workers for a rank. On a CPU, the model needs most cores."""
    share = cores_per_rank()
    return min(MAX_WORKERS, max(1, share // 4 if accelerator == "cpu" else share - 1))


def shared_memory_needed(workers: int, batch_bytes: int) -> int:
    """Return the bytes of shared memory that the batches in flight take."""
    return (workers * _BATCHES_PER_WORKER + _BATCHES_IN_USE) * batch_bytes


def possible_workers(wanted: int, items: Items, batch_bytes: int) -> int:
    """Limit `wanted` workers to those that can share `items` and fit in shared memory."""
    if not items.shareable:
        return 0
    if not wanted or not os.path.isdir(SHARED_MEMORY):
        return wanted
    free, per_batch = shutil.disk_usage(SHARED_MEMORY).free, batch_bytes * local_ranks()
    workers = max(0, (free // per_batch - _BATCHES_IN_USE) // _BATCHES_PER_WORKER)
    if workers < wanted:  # any more would die of a bus error
        needed = shared_memory_needed(wanted, per_batch)
        _warn_once(
            f"{wanted} loader worker(s) a process need {needed / 1e6:,.1f} MB of shared memory, "
            f"and {SHARED_MEMORY} has {free / 1e6:,.0f} MB free, so using {workers}. "
            "For full speed, enlarge it, as with docker run --shm-size 8g."
        )
    return min(wanted, workers)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
