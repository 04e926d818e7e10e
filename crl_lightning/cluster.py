"""Lightning's cluster environment for the launcher of this process, torchrun or Slurm."""

import os

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from crl_lightning.slurm import SlurmStep, slurm_step


class _SlurmStepEnvironment(SLURMEnvironment):
    """Reads the job step's layout. Lightning's class reads the job's, and needs more flags."""

    def __init__(self, step: SlurmStep) -> None:
        self.step, self.auto_requeue, self.requeue_signal = step, False, None

    @property
    def main_address(self) -> str:
        first = self.resolve_root_node_address(self.step.hosts) if self.step.nodes > 1 else None
        return os.environ.get("MASTER_ADDR") or first or "127.0.0.1"

    def world_size(self) -> int:
        return self.step.tasks

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Do nothing, since `Hardware.choose` has already checked them against the step."""


def launcher_environment() -> ClusterEnvironment | None:
    """Return the environment of torchrun or Slurm, if either started this and other processes."""
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        return environment if environment.world_size() > 1 else None
    step = slurm_step()
    return None if step is None else _SlurmStepEnvironment(step)


def global_rank() -> int:
    """Return this process's rank, even before the process group exists."""
    environment = launcher_environment()
    return environment.global_rank() if environment else 0
