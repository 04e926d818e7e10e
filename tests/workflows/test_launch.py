import os
import signal
import subprocess
import sys
import time

import pytest

import crl_lightning as crl
from crl_lightning import distributed
from tests.support import ROOT, on_ranks, read_metrics, wandb_folders


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def group_is_gone(process):
    listing = subprocess.run(["ps", "-eo", "pgid=,stat="], capture_output=True, text=True).stdout
    rows = [line.split() for line in listing.splitlines()]
    return not any(int(group) == process.pid and state[0] != "Z" for group, state in rows)


def test_a_mistake_on_one_rank_is_reported_once_without_a_traceback(capfd, monkeypatch):
    def job():
        if distributed.rank() == 1:
            raise crl.UserError("only rank 1 sees this")
        distributed.gather_objects(None)

    monkeypatch.setattr(crl.workflows.launch, "_GRACE_SECONDS", 0.5)
    with pytest.raises(crl.UserError, match="only rank 1"):
        on_ranks(job, 2)
    assert "Traceback" not in capfd.readouterr().err


def test_a_rank_that_dies_ends_the_others():
    def job():
        os._exit(7) if distributed.rank() == 1 else time.sleep(600)

    with pytest.raises(ChildProcessError, match="Rank 1 ended with status 7"):
        on_ranks(job, 2)


@pytest.mark.parametrize(
    ("devices", "number", "status"), [(1, signal.SIGTERM, 143), (2, signal.SIGKILL, -9)]
)
def test_a_stopped_run_does_not_look_finished_and_leaves_no_process(
    photos, tmp_path, devices, number, status
):
    flags = f"--data {photos} --out {tmp_path} --epochs 100000 --devices {devices}"
    flags += " --wandb.mode disabled"
    command = [
        sys.executable,
        ROOT / "train.py",
        *flags.split(),
        "--trainer.compile=false",
        "--trainer.accelerator=cpu",
    ]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        wait_until((tmp_path / "last.ckpt").exists)
        process.send_signal(number)
        assert process.wait(60) == status
    finally:
        process.kill()
    wait_until(lambda: group_is_gone(process))
    assert crl.Run(tmp_path).checkpoint["global_step"] > 0
    assert not (tmp_path / "summary.json").exists()


def test_torchrun_can_start_the_ranks(photos, tmp_path):
    torchrun = "-m torch.distributed.run --nproc_per_node 2 --standalone --local_addr 127.0.0.1"
    flags = f"--data {photos} --out {tmp_path} --epochs 2 --trainer.accelerator cpu"
    command = [sys.executable, *torchrun.split(), ROOT / "train.py", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 x cpu") == result.stdout.count("Saved") == 1
    assert len(wandb_folders(tmp_path)) == 1
    assert [row["step"] for row in read_metrics(tmp_path)] == [0, 1, 8, 8, 8]
