"""Building the Trainer that every command uses, and choosing each rank's device."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy

from crl_lightning import _compat
from crl_lightning.callbacks import AtomicCheckpointIO
from crl_lightning.cluster import launcher_environment
from crl_lightning.config.hardware import Hardware
from crl_lightning.evaluation.extraction import Device

_TIMEOUT = timedelta(minutes=30)  # Lightning's


def rank_device(hardware: Hardware, workers: int | None = None) -> Device:
    """Return where this rank computes outside of training, and in which precision."""
    environment, kind = launcher_environment(), hardware.accelerator
    index = environment.local_rank() if environment and not hardware.shared_backend else 0
    # As in Lightning, a CPU takes bf16 in place of fp16.
    dtype = torch.float16 if hardware.precision == "16-mixed" and kind != "cpu" else torch.bfloat16
    precision = partial(torch.autocast, kind, dtype, enabled=hardware.precision.endswith("mixed"))
    return Device(torch.device(kind if kind == "cpu" else f"{kind}:{index}"), precision, workers)


def connect(hardware: Hardware, environment: ClusterEnvironment) -> None:
    """Take this rank's GPU and join the process group, as Lightning would later."""
    device = rank_device(hardware).device
    if hardware.accelerator == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        os.environ["MASTER_ADDR"] = environment.main_address
        os.environ["MASTER_PORT"] = str(environment.main_port)
        dist.init_process_group(
            hardware.backend,
            rank=environment.global_rank(),
            world_size=hardware.ranks,
            timeout=_TIMEOUT,
            device_id=device if hardware.backend == "nccl" else None,
        )
        atexit.register(_disconnect)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def make_trainer(
    hardware: Hardware,
    callbacks: Sequence[pl.Callback] = (),
    unused_parameters: Literal["fixed", "varying"] | None = None,
    **options: Any,
) -> pl.Trainer:
    """Return a Trainer that adds no logger, progress bar or checkpoint of its own.

    `unused_parameters` allows layers that the loss does not reach. If they vary from step to
    step, DDP makes the host wait in each step that leaves some out.
    """
    shared = [rank_device(hardware).device] * hardware.devices if hardware.shared_backend else None
    alone = TorchElasticEnvironment() if shared else LightningEnvironment()
    ddp = DDPStrategy(
        parallel_devices=shared,
        process_group_backend=hardware.backend,
        find_unused_parameters=unused_parameters == "varying",
        static_graph=unused_parameters == "fixed",
    )
    _compat.build_ddp_plainly(ddp)
    defaults: dict[str, Any] = {"logger": False, "log_every_n_steps": 0}
    trainer = pl.Trainer(
        accelerator=hardware.accelerator,
        devices=1 if shared else hardware.devices,
        num_nodes=hardware.num_nodes,
        strategy=ddp if hardware.distributed else "auto",
        precision=hardware.precision,
        plugins=[AtomicCheckpointIO(), launcher_environment() or alone],
        callbacks=list(callbacks),
        # Lightning refuses a user's callback of either kind unless its switch is on.
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
        default_root_dir=os.devnull,  # under Slurm, it would load any hpc_ckpt_* file there
        **defaults | options,
    )
    _compat.disable_signal_handling(trainer)
    return trainer


def can_compile(accelerator: str) -> bool:
    """Return whether `torch.compile` works here, which takes a compiler and Python's headers."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=accelerator))
    except Exception:  # each missing piece has an error of its own
        return False
    return True
