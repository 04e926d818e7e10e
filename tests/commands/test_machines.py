"""Two nodes in network namespaces of their own, each with its own cache and copy of the data."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml

import crl_lightning as crl
from tests.stopping import STOPPABLE, wait_until
from tests.support import ROOT, read_metrics

pytestmark = pytest.mark.slow
ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for examples, and known only inside the namespaces
JOB = STOPPABLE | {"encoder_args": {}, "trainer.precision": "32-true", "optimizer.name": "sgd"}
JOB |= {"checkpoint.every_seconds": 0, "trainer.cache": True, "monitor.enabled": False}
# A minute of silence is cut to twelve seconds.
RANK = """
from crl_lightning import cli, startup
with startup.importing():
    from crl_lightning.engine import process_group
process_group.BEAT_SECONDS = 0.2
raise SystemExit(cli.main())
"""
BOUND_SECONDS = 60


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"crl-{os.getpid()}-{node}" for node in range(2)]
    try:
        ip("netns", "add", names[0])
    except OSError, subprocess.CalledProcessError:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            kill_all_in(name)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def processes_in(host):
    return subprocess.run(["ip", "netns", "pids", host], capture_output=True).stdout.split()


def kill_all_in(host):
    for process in processes_in(host):
        subprocess.run(["kill", f"-{signal.SIGKILL}", process], capture_output=True)


def test_a_cut_link_and_a_dead_node_end_the_others_and_the_job_resumes(hosts, photos, tmp_path):
    out, pause = tmp_path / "run", tmp_path / "paused"
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | {"out": str(out)}, sort_keys=False))
    (tmp_path / "rank.py").write_text(RANK)
    copies = [shutil.copytree(photos, tmp_path / f"photos{node}") for node in range(2)]

    def start(node, step):
        command = (
            f"ip netns exec {hosts[node]} {sys.executable} -m torch.distributed.run --nnodes 2"
        )
        command += f" --node_rank {node} --master_addr {ADDRESSES[0]} --master_port 29500 rank.py"
        variables = {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": str(ROOT), "WANDB_SERVICE": ""}
        variables |= {"CRL_CACHE_DIR": f"cache{node}", "PAUSE": f"{step} {pause}"}
        with (tmp_path / f"log{node}").open("w") as log:
            return subprocess.Popen(
                [*command.split(), "--config", "job.yaml", "--data", copies[node]],
                cwd=tmp_path,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )

    def run_until(step, fault):
        """Each node's status and log, after a `fault` during that step."""
        nodes = [start(node, step) for node in range(2)]
        if fault:
            wait_until(pause.exists, 240)
            fault()
            pause.unlink()
        deadline = time.monotonic() + (BOUND_SECONDS if fault else 240)
        statuses = [node.wait(deadline - time.monotonic()) for node in nodes]
        wait_until(lambda: not any(map(processes_in, hosts)), 10)
        return statuses, [(tmp_path / f"log{node}").read_text() for node in range(2)]

    statuses, logs = run_until(5, lambda: ip("-n", hosts[1], "link", "set", "wire", "down"))
    assert statuses == [1, 1]
    assert "crl: Rank 1 has stopped answering. Run the same command again" in logs[0]
    assert "crl: The first node has ended, or cannot be reached. Run the same" in logs[1]
    assert crl.Run(out).state.step == 4
    ip("-n", hosts[1], "link", "set", "wire", "up")

    statuses, logs = run_until(9, lambda: kill_all_in(hosts[1]))
    assert statuses == [1, -signal.SIGKILL]
    assert "resuming from step 4" in logs[0]
    assert "crl: Rank 0 has lost its link to another rank. Run the same command again" in logs[0]
    assert "[rank0]: Traceback" not in logs[0]

    statuses, logs = run_until(0, None)
    assert statuses == [0, 0], logs
    assert "resuming from step 8" in logs[0]
    straight = crl.pretrain(data=photos, out=tmp_path / "straight", **JOB)
    states = [run.state.weights for run in (crl.Run(out), straight)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert [row["step"] for row in read_metrics(out)] == [r["step"] for r in read_metrics(straight)]
