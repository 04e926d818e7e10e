"""Slurm, by the variables that it sets and with stand-ins for its commands."""

import os
import pty
import subprocess

import pytest
from pytorch_lightning.utilities import rank_zero_only

from crl_lightning.cluster import launcher_environment
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import TrainerConfig
from crl_lightning.data.processes.parallel import host_memory, local_ranks
from crl_lightning.engine.trainer import make_trainer
from crl_lightning.errors import UserError
from tests.support import ROOT

# What `srun -n 4` sets for its first task, in a job of three nodes of which it takes two.
STEP = {
    "JOB_ID": 7,
    "JOB_NAME": "interactive",
    "NTASKS": 4,
    "NNODES": 3,
    "NODELIST": "n[1-3]",
    "STEP_NUM_TASKS": 4,
    "STEP_NUM_NODES": 2,
    "STEP_NODELIST": "n[2-3]",
    "STEP_TASKS_PER_NODE": "2(x2)",
    "PROCID": 0,
    "LOCALID": 0,
    "NODEID": 0,
}


@pytest.fixture
def step(monkeypatch):
    def choose(**changes):
        for name, value in (STEP | changes).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return Hardware.choose(None, TrainerConfig("cpu"))

    return choose


def test_the_layout_comes_from_the_step_without_ntasks_per_node(monkeypatch, step):
    hardware = step(TASK_PID=os.getpid(), PROCID=3, LOCALID=1, NODEID=1)
    assert (hardware.devices, hardware.num_nodes) == (2, 2)
    assert launcher_environment().main_address == "n2"
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # or later tests would think themselves rank 3
    trainer = make_trainer(hardware)
    assert (trainer.global_rank, trainer.local_rank, trainer.world_size) == (3, 1, 4)
    with pytest.raises(UserError, match=r"unevenly.*3,1.*--ntasks-per-node"):
        step(STEP_TASKS_PER_NODE="3,1")


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
@pytest.mark.parametrize(("task", "ranks"), [("a shell", 1), ("a script", 4), ("hidden", 1)])
def test_a_command_in_an_interactive_shell_is_one_process(step, task, ranks):
    terminal = pty.openpty()
    stdin = terminal[1] if task == "a shell" else subprocess.PIPE
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as process:
        try:
            assert step(TASK_PID=0 if task == "hidden" else process.pid).ranks == ranks
            assert local_ranks() == min(ranks, 2)
        finally:
            process.kill()
            list(map(os.close, terminal))


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/memory.max": "max",
                "slurm/job_7/memory.max": 5000,
                "slurm/job_7/step_0/memory.max": 9000,
            },
        ),
        ("5:cpu:/a\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": 5000}),
        ("0::/outside/the/container", {"memory.max": 5000}),
    ],
)
def test_the_memory_is_the_lowest_limit_along_the_cgroups_path(tmp_path, groups, limits):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == 5000


@pytest.mark.parametrize(
    ("saved", "status", "restarts", "requeued"),
    [
        ("last.ckpt", 138, 0, True),
        (".scoring/key/probe.pt", 138, 49, True),
        ("config.yaml", 138, 0, False),
        ("last.ckpt", 138, 50, False),
        ("last.ckpt", 1, 0, False),
    ],
)
def test_the_example_requeues_only_after_progress(tmp_path, saved, status, restarts, requeued):
    (tmp_path / "a run" / ".scoring" / "key").mkdir(parents=True)
    (tmp_path / "a run" / "last.ckpt").touch()
    srun = f"touch new && mv new 'a run/{saved}'; exit {status}"
    for name, script in {"srun": srun, "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    result = subprocess.run(
        ["bash", ROOT / "examples" / "pretrain.sbatch", "--out", "a run"],
        cwd=tmp_path,
        env=variables | {"SLURM_RESTART_COUNT": str(restarts)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * requeued)
    assert ("Not requeued" in result.stderr) == (status == 138 and not requeued)
