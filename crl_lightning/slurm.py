"""The layout of the Slurm job step that started this process, from the step's own variables."""

import os
import re
from typing import NamedTuple

from crl_lightning.errors import require

_SHELL_JOB_NAMES = ("bash", "sh", "zsh", "interactive")  # as `srun --pty` and `salloc` name jobs


class SlurmStep(NamedTuple):
    """A job step's numbers of tasks and nodes, and Slurm's list of its hosts."""

    tasks: int
    nodes: int
    hosts: str


def slurm_step() -> SlurmStep | None:
    """Return the step, if `srun` started this process as one of several tasks.

    A batch script is one process. So is a command typed in an interactive shell, although it
    inherits the variables of the step that started the shell.
    """
    variables = os.environ
    tasks = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or _in_interactive_shell():
        return None
    layout = variables.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 2(x3),1
    require(
        len(set(re.sub(r"\(x\d+\)", "", layout).split(","))) == 1,
        f"Slurm has spread the tasks unevenly over the nodes, as {layout}. Give srun "
        "--ntasks-per-node.",
    )
    nodes = int(variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1"))
    hosts = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_NODELIST", "")
    return SlurmStep(tasks, nodes, hosts)


def _in_interactive_shell() -> bool:
    """Return whether Slurm's task is a shell on a terminal, and this process only its child."""
    variables = os.environ
    task = variables.get("SLURM_TASK_PID")
    if task == str(os.getpid()) or variables.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        # A job's name cannot tell: an srun that is typed in the shell has the same one.
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:  # a container hides the task
        on_terminal = "SLURM_PTY_PORT" in variables and os.isatty(0)
        return on_terminal or variables.get("SLURM_JOB_NAME") in _SHELL_JOB_NAMES
