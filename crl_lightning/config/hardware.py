"""The devices and the precision that a command runs with."""

import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Literal, cast

import torch

from crl_lightning.cluster import launcher_environment
from crl_lightning.config.schema import Precision, TrainerConfig
from crl_lightning.data.processes.parallel import local_ranks
from crl_lightning.errors import require
from crl_lightning.losses.precision import has_fast_bf16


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


@dataclass(frozen=True)
class Hardware:
    """The resolved `--devices` and `--trainer` settings.

    With a `shared_backend`, the ranks, even a single one, form a process group on one device.
    `since` is the `time.time` at which the command began.
    """

    accelerator: str
    devices: int
    num_nodes: int
    precision: Precision | Literal["64-true"]
    shared_backend: str | None = None
    since: float = field(default_factory=time.time, compare=False)

    @classmethod
    def choose(cls, devices: int | None, config: TrainerConfig) -> Hardware:
        """Return the hardware that was asked for, with defaults for what was left open."""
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
        return self.ranks > 1 or self.shared_backend is not None

    @property
    def backend(self) -> str:
        """The name of the library that carries the collectives."""
        return self.shared_backend or ("nccl" if self.accelerator == "cuda" else "gloo")

    def recorded_in(self, config: TrainerConfig) -> TrainerConfig:
        """Return the config with this precision, which a resumed run must keep."""
        return replace(config, precision=cast(Precision, self.precision))

    def __str__(self) -> str:
        return f"{self.ranks} x {self.accelerator}, {self.precision}"
