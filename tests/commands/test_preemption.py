"""Real processes and real signals."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import yaml

import crl_lightning as crl
from tests.stopping import STOPPABLE, group_is_gone, outcome, wait_until
from tests.support import QUICK, ROOT, read_metrics, read_wandb, wandb_folders

pytestmark = pytest.mark.slow


def start(*command, signals=(), **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ
        | {"SIGNALS": json.dumps(signals), "PYTHONPATH": str(ROOT), "WANDB_SERVICE": ""}
        | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    wait_until(lambda: group_is_gone(process), 10)
    return process.returncode, output, errors


@pytest.fixture
def job(photos, tmp_path):
    settings = {
        **STOPPABLE,
        "data": str(photos),
        "out": str(tmp_path / "run"),
        "trainer.workers": 1,
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return "-m", "crl_lightning", "--config", tmp_path / "job.yaml"


def saved_step(folder):
    return crl.Run(folder / "run").state.step


@pytest.mark.usefixtures("brisk")
def test_two_ranks_save_on_ctrl_c_and_one_goes_on_with_the_same_batches(job, photos, tmp_path):
    resumed, straight = tmp_path / "resumed", tmp_path / "straight"
    resumed.mkdir(), straight.mkdir()
    interrupt = [[1, 6, signal.SIGINT, True]]  # a terminal sends it to every process
    process = start(*job, "--devices", 2, signals=interrupt, VIEWS=str(resumed))
    status, output, errors = finish(process)
    assert (status, saved_step(tmp_path)) == (130, 6), errors
    assert "saved at step 6 of 14" in output
    assert "Traceback" not in errors
    assert {"data_wait/rank0", "data_wait/rank1"} < read_metrics(tmp_path / "run")[-2].keys()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIEWS", str(resumed))
        crl.pretrain(out=tmp_path / "run", **QUICK)
        patch.setenv("VIEWS", str(straight))
        crl.pretrain(data=photos, out=tmp_path / "other", **STOPPABLE)
    for step in range(14):
        shares = [torch.load(path) for path in sorted(resumed.glob(f"{step}-*"))]
        assert len(shares) == (2 if step < 6 else 1)
        assert torch.equal(torch.cat(shares, dim=1), torch.load(straight / f"{step}-0"))


def test_term_and_then_kill_to_every_process_lose_nothing_even_in_wandb(job, photos, tmp_path):
    job = *job, "--wandb.mode", "offline", "--checkpoint.every_seconds", 0
    process = start(*job, signals=[[0, 3, signal.SIGTERM, True]])
    process.stdout.close()  # as when the signal ends tee too
    status, _, errors = finish(process)
    assert (status, saved_step(tmp_path), errors) == (143, 3, "")
    assert not (tmp_path / "run" / "summary.json").exists()

    process = start(*job, signals=[[0, 10, signal.SIGKILL, False]])
    assert process.wait(240) == -9
    run = crl.pretrain(out=tmp_path / "run", trainer=QUICK["trainer"])  # its worker may yet live
    finish(process)
    assert outcome(run) == outcome(crl.pretrain(data=photos, out=tmp_path / "other", **STOPPABLE))
    files = {path.name for path in run.path.glob("wandb/offline-run-*/*.wandb")}
    assert files == {f"run-{run.state.run_id}.wandb"}
    first, _, last = wandb_folders(run)  # the killed one may hold nothing
    logged = [row for folder in (first, last) for row in read_wandb(folder)]
    for row, sent in zip(read_metrics(run), logged, strict=True):
        assert row.pop("step") == sent["trainer/global_step"]
        assert row == {name: sent[name] for name in row}


def test_two_nodes_stop_together_wait_for_a_slow_one_and_not_for_a_dead_one(photos, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port {port}"
    script = ROOT / "tests" / "commands" / "two_nodes.py", photos, tmp_path
    nodes = [
        start(
            *torchrun.split(),
            *("--node_rank", node, *script),
            CRL_CACHE_DIR=str(tmp_path / f"cache{node}"),
            GLOO_SOCKET_IFNAME="lo",
        )
        for node in range(2)
    ]
    (status, output, errors), (other_status, other_output, _) = map(finish, nodes)
    expected = ["stop 143 at 2", "stop 138 at 5", "stop 143 at 8", "differ", "waited"]
    for text in (output, other_output):
        assert [line[2:] for line in text.splitlines() if line.startswith("> ")] == expected, errors
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")
    assert output.count("Saved") == 2
    assert "Saved" not in other_output
    assert len(wandb_folders(tmp_path / "straight")) == 1
    assert status and other_status
    assert "crl: Rank 1 has stopped answering." in errors


def test_the_ranks_save_when_a_signal_ends_torchrun_alone(job, tmp_path):
    pause = tmp_path / "paused"
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --standalone --local_addr 127.0.0.1"
    job = *job, "--checkpoint.every_seconds", 1000
    process = start(*torchrun.split(), *job, PAUSE=f"6 {pause}", GLOO_SOCKET_IFNAME="lo")
    wait_until(pause.exists, 240)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == -signal.SIGUSR1
    time.sleep(3)  # for the ranks' next heartbeat
    pause.unlink()
    _, output, errors = finish(process)
    assert "saved at step 6 of 14" in output, errors
    assert saved_step(tmp_path) == 6
    assert "Traceback" not in errors
