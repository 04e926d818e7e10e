"""What the machine offers, and a Trainer set up for it."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.utilities.exceptions import SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from crl_lightning.callbacks import AtomicCheckpointIO
from crl_lightning.data.parallel import local_ranks
from crl_lightning.errors import UserError, require
from crl_lightning.workflows.config import Precision, TrainerConfig

# Views on each rank that repay compiling. A CPU pays 12 s and saves 9 microseconds a view.
COMPILE_AFTER_VIEWS = {"cpu": 2_000_000, "cuda": 20_000_000}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def launcher_environment() -> ClusterEnvironment | None:
    """The environment of torchrun or Slurm, if this process is one of several that it started."""
    for kind in (TorchElasticEnvironment, SLURMEnvironment):
        if kind.detect() and (environment := kind()).world_size() > 1:
            return environment
    return None


def global_rank() -> int:
    """This process's rank, known before any process group is."""
    environment = launcher_environment()
    return environment.global_rank() if environment else 0


@dataclass(frozen=True)
class Hardware:
    """The resolved `--devices` and `--trainer` settings."""

    accelerator: str
    devices: int
    num_nodes: int
    precision: Precision

    @classmethod
    def choose(cls, devices: int | None, config: TrainerConfig) -> "Hardware":
        """Fill in what the user left open."""
        gpus = torch.cuda.device_count()
        accelerator = config.accelerator or ("cuda" if gpus else "cpu")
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
        precision = config.precision or ("bf16-mixed" if has_fast_bf16(accelerator) else "32-true")
        return cls(accelerator, devices, nodes, precision)

    @property
    def ranks(self) -> int:
        """The number of processes on all nodes."""
        return self.devices * self.num_nodes

    def __str__(self) -> str:
        return f"{self.ranks} x {self.accelerator}, {self.precision}"

    def trainer(self, unused_parameters: bool = False, **options: Any) -> pl.Trainer:
        """A Trainer that does nothing unasked: no logger, bar or checkpoint of its own.

        `unused_parameters` allows layers that the loss never reaches, at a small cost in DDP.
        """
        ddp = "ddp_find_unused_parameters_true" if unused_parameters else "ddp"
        defaults: dict[str, Any] = {
            "logger": False,
            "enable_progress_bar": False,
            "log_every_n_steps": 0,
        }
        return pl.Trainer(
            accelerator=self.accelerator,
            devices=self.devices,
            num_nodes=self.num_nodes,
            strategy=ddp if self.ranks > 1 else "auto",
            precision=self.precision,
            plugins=[AtomicCheckpointIO(), launcher_environment() or LightningEnvironment()],
            benchmark=self.accelerator == "cuda",
            enable_checkpointing=False,
            enable_model_summary=False,
            **defaults | options,
        )


def has_fast_bf16(accelerator: str) -> bool:
    """Whether bf16 runs natively. Emulated, it is slower than fp32."""
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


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
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advice on choices that the workflows make, and correct its exit status."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", category=FutureWarning, module="pytorch_lightning")
            yield
    except SIGTERMException:
        raise SystemExit(143) from None  # Lightning's 0 would look like a finished run
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU is out of memory. Lower --batch_size or --image_size.") from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
