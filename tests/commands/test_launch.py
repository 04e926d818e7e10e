import os
import signal
import subprocess
import sys
import time

import pytest

import crl_lightning as crl
from crl_lightning import distributed
from tests.stopping import group_is_gone, wait_until
from tests.support import ROOT, on_ranks

pytestmark = pytest.mark.slow


def test_a_mistake_on_one_rank_is_reported_once_without_a_traceback(capfd, monkeypatch):
    def job():
        if distributed.rank() == 1:
            raise crl.UserError("only rank 1 sees this")
        distributed.gather_objects(None)

    monkeypatch.setattr(crl.engine.launch, "_GRACE_SECONDS", 0.5)
    with pytest.raises(crl.UserError, match="only rank 1"):
        on_ranks(job, 2)
    assert "Traceback" not in capfd.readouterr().err


def test_a_rank_that_dies_ends_the_others():
    def job():
        os._exit(7) if distributed.rank() == 1 else time.sleep(600)

    with pytest.raises(ChildProcessError, match="Rank 1 ended with status 7"):
        on_ranks(job, 2)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_supervisor_alone_leaves_a_checkpoint_and_no_process(
    photos, tmp_path, number, status
):
    flags = f"--data {photos} --out {tmp_path} --epochs 100000 --devices 2 --trainer.workers 1"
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
    assert crl.Run(tmp_path).state.step > 0
    assert not (tmp_path / "summary.json").exists()
