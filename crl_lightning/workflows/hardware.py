"""What the machine offers, and a Trainer set up for it."""

import atexit
import ctypes
import logging
import math
import os
import platform
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from crl_lightning.callbacks import AtomicCheckpointIO
from crl_lightning.data.parallel import local_ranks
from crl_lightning.errors import UserError, require
from crl_lightning.losses.precision import has_fast_bf16
from crl_lightning.workflows.cluster import launcher_environment
from crl_lightning.workflows.config import Precision, TrainerConfig

# Views of 32 x 32 pixels that repay compiling. A CPU pays 12 s and saves 9 microseconds a view.
_COMPILE_AFTER_VIEWS = {"cpu": 2_000_000, "cuda": 20_000_000, "mps": math.inf}
_THREADS_BESIDE_A_GPU = 4
_TIMEOUT = timedelta(minutes=30)  # Lightning's
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def _usual_precision(accelerator: str, in_this_process: bool) -> Precision:
    """Return the fastest precision. A process that only supervises must not initialise CUDA."""
    if accelerator != "cuda":
        return "bf16-mixed" if has_fast_bf16(accelerator) else "32-true"
    if in_this_process or torch.cuda.is_initialized():
        major = torch.cuda.get_device_capability(0)[0]
    else:
        code = "import torch; print(torch.cuda.get_device_capability(0)[0])"
        answer = subprocess.run([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE)
        require(not answer.returncode, "CUDA does not start. Use --trainer.accelerator cpu.")
        major = int(answer.stdout.split()[-1])
    # Tensor cores came with compute capability 7, and learnt bf16 with 8.
    return "bf16-mixed" if major >= 8 else "16-mixed" if major == 7 else "32-true"


class _DDPStrategy(DDPStrategy):
    """Builds DDP on the stream that trains. On Lightning's side stream, every rank warns."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        # Given its device, DDP would copy to it what a batch keeps on the host, and wait for that.
        return DistributedDataParallel(model, **self._ddp_kwargs)


@dataclass(frozen=True)
class Hardware:
    """The resolved `--devices` and `--trainer` settings.

    `rehearsal` names a backend over which the ranks, even one, form a group on one device.
    `since` is when the command took them, by `time.time`.
    """

    accelerator: str
    devices: int
    num_nodes: int
    precision: Precision | Literal["64-true"]
    rehearsal: str | None = None
    since: float = field(default_factory=time.time, compare=False)

    @classmethod
    def choose(cls, devices: int | None, config: TrainerConfig) -> Hardware:
        """Fill in what the user left open."""
        gpus = torch.cuda.device_count()
        # Several processes cannot share Apple's GPU.
        apple = (
            torch.backends.mps.is_available()
            and devices in (None, 1)
            and not launcher_environment()
        )
        accelerator = config.accelerator or ("cuda" if gpus else "mps" if apple else "cpu")
        gpus = int(apple) if accelerator == "mps" else gpus
        if environment := launcher_environment():
            devices = devices or local_ranks()
            nodes = config.num_nodes or max(1, environment.world_size() // devices)
            require(
                devices * nodes == environment.world_size(),
                f"The launcher started {environment.world_size()} processes, not {devices} on "
                f"each of {nodes} node(s). Correct --devices and --trainer.num_nodes.",
            )
        else:
            devices, nodes = devices or (max(1, gpus) if accelerator == "cuda" else 1), 1
            require(
                config.num_nodes in (None, 1),
                "Several nodes need a launcher. Start this command on each with torchrun or srun.",
            )
        require(
            accelerator == "cpu" or devices <= gpus,
            f"{devices} GPU(s) were asked for and {gpus} found. "
            "Lower --devices or use --trainer.accelerator cpu.",
        )
        precision = config.precision or _usual_precision(
            accelerator, devices == 1 or bool(environment)
        )
        return cls(accelerator, devices, nodes, precision)

    @property
    def ranks(self) -> int:
        """The number of processes on all nodes."""
        return self.devices * self.num_nodes

    @property
    def distributed(self) -> bool:
        """Whether there is a process group."""
        return self.ranks > 1 or self.rehearsal is not None

    @property
    def backend(self) -> str:
        """What carries the collectives."""
        return self.rehearsal or ("nccl" if self.accelerator == "cuda" else "gloo")

    def repays_compiling(self, views: int, volume: int) -> bool:
        """Whether so many views over all ranks do, each of `volume` pixels or tokens."""
        return views * max(1, volume / 32**2) / self.ranks >= _COMPILE_AFTER_VIEWS[self.accelerator]

    def connect(self, environment: ClusterEnvironment) -> None:
        """Take this rank's GPU and join the process group, as Lightning would later."""
        gpu = torch.device("cuda", 0 if self.rehearsal else environment.local_rank())
        if self.accelerator == "cuda":
            torch.cuda.set_device(gpu)
        if not dist.is_initialized():
            os.environ["MASTER_ADDR"] = environment.main_address
            os.environ["MASTER_PORT"] = str(environment.main_port)
            dist.init_process_group(
                self.backend,
                rank=environment.global_rank(),
                world_size=self.ranks,
                timeout=_TIMEOUT,
                device_id=gpu if self.backend == "nccl" else None,
            )
            atexit.register(_disconnect)

    def __str__(self) -> str:
        return f"{self.ranks} x {self.accelerator}, {self.precision}"

    def trainer(
        self, unused_parameters: Literal["fixed", "varying"] | None = None, **options: Any
    ) -> pl.Trainer:
        """A Trainer that does nothing unasked: no logger, bar or checkpoint of its own.

        `unused_parameters` allows layers that the loss does not reach. If they vary from step to
        step, DDP makes the host wait in each step that leaves some out.
        """
        first = torch.device("cuda:0" if self.accelerator == "cuda" else "cpu")
        shared = [first] * self.devices if self.rehearsal else None
        alone = TorchElasticEnvironment() if self.rehearsal else LightningEnvironment()
        ddp = _DDPStrategy(
            parallel_devices=shared,
            process_group_backend=self.backend,
            find_unused_parameters=unused_parameters == "varying",
            static_graph=unused_parameters == "fixed",
        )
        defaults: dict[str, Any] = {
            "logger": False,
            "enable_progress_bar": False,
            "log_every_n_steps": 0,
        }
        trainer = pl.Trainer(
            accelerator=self.accelerator,
            devices=1 if shared else self.devices,
            num_nodes=self.num_nodes,
            strategy=ddp if self.distributed else "auto",
            precision=self.precision,
            plugins=[AtomicCheckpointIO(), launcher_environment() or alone],
            benchmark=self.accelerator == "cuda",
            enable_checkpointing=False,
            enable_model_summary=False,
            default_root_dir=os.devnull,  # under Slurm, it would load any hpc_ckpt_* file there
            **defaults | options,
        )
        # Its handler exits 0, and deadlocks several ranks. No option turns it off.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Without the handler, this only makes every rank wait for its GPU at every step.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        return trainer


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def can_compile(accelerator: str) -> bool:
    """Whether `torch.compile` works here, which takes a compiler and Python's headers."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=accelerator))
    except Exception:  # each missing piece has an error of its own
        return False
    return True


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed blocks meanwhile.

    It otherwise returns each large tensor to the system, and a CPU step spends a fifth of its time
    faulting the same pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # the values that glibc's own tuning reaches once it has seen large blocks
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


@contextmanager
def sparing_cores(accelerator: str) -> Iterator[None]:
    """Keep torch to a few threads meanwhile if a GPU does the work, unless the user chose a number.

    The host's operations are then small. Threads on every core gain nothing on those, and wait for
    one another at length when another job shares the machine.
    """
    before = torch.get_num_threads()
    if accelerator == "cuda" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(before, _THREADS_BESIDE_A_GPU))
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advice on choices that the workflows make."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
            # DDP says so of 1 x 1 convolutions in channels-last, whose two layouts are the same.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view")
            yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU is out of memory. Lower --trainer.chunk_size to pretrain, and otherwise "
            "--batch_size."
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
