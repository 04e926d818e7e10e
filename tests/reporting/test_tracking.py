"""What the real W&B client records, offline, for a run that is stopped and resumed."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import crl_lightning as crl
from crl_lightning.reporting import WandbConfig, tracking
from crl_lightning.signals import Stopped
from tests.stopping import STOPPABLE
from tests.support import ROOT, wandb_folders, wandb_records
from tests.support import crl as run_crl

OFFLINE = WandbConfig(mode="offline")


def test_each_segment_resumes_the_run_and_the_advice_uploads_them_all(tmp_path):
    folder = tmp_path / "it's $a run"
    for _ in range(2):
        with tracking.wandb_logger(folder, OFFLINE, run_id="same") as logger:
            advice = tracking.describe(logger)
        time.sleep(1)  # a segment's folder is named by the second
    segments = wandb_folders(folder)
    assert [wandb_records(each, "run")[0]["resume"] for each in segments] == [True, True]
    command = advice.partition("upload with: wandb ")[2]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    assert words.splitlines() == ["sync", "--include-online", *map(str, segments)]


def test_neither_the_script_nor_a_file_of_defaults_reaches_wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["secret_script.py"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "secret_script.py", raising=False)
    (tmp_path / "config-defaults.yaml").write_text("secret_key:\n  value: secret_value\n")
    with tracking.wandb_logger(Path("."), OFFLINE, settings={"epochs": 3}) as logger:
        assert dict(logger.experiment.config) == {"epochs": 3}
        assert logger.experiment.settings.program == "crl"
    assert Path.cwd() == tmp_path
    (log,) = wandb_folders(tmp_path)[0].glob("*.wandb")
    assert b"secret" not in log.read_bytes()


@pytest.mark.parametrize(
    ("number", "marks"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 1), (signal.SIGINT, 0)]
)
def test_a_schedulers_signal_marks_the_run_as_preempted(tmp_path, number, marks):
    with pytest.raises(Stopped), tracking.wandb_logger(tmp_path, OFFLINE):
        raise Stopped(number, step=3)
    (segment,) = wandb_folders(tmp_path)
    assert len(wandb_records(segment, "preempting")) == marks
    assert wandb_records(segment, "exit")[0]["exit_code"] == 128 + number


@pytest.mark.slow
def test_a_sweeps_run_resumes_by_hand_under_its_own_id_and_project(photos, tmp_path, brisk):
    job = STOPPABLE | {
        "data": str(photos),
        "out": str(tmp_path / "run"),
        "wandb": {"mode": "offline"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    agent = {"WANDB_SWEEP_ID": "s", "WANDB_RUN_ID": "trial", "WANDB_PROJECT": "swept"}
    agent |= {"WANDB_ENTITY": "team", "SIGNALS": json.dumps([[0, 3, signal.SIGTERM, False]])}
    stopped = run_crl("--config", tmp_path / "job.yaml", cwd=ROOT, env=os.environ | agent)
    assert stopped.returncode == 143, stopped.stderr
    run = crl.pretrain(out=tmp_path / "run", trainer=STOPPABLE["trainer"])
    records = [wandb_records(each, "run")[0] for each in wandb_folders(run)]
    assert [(r["run_id"], r["project"], r["entity"]) for r in records] == [
        ("trial", "swept", "team")
    ] * 2
