"""A small run that a real signal stops at a chosen step, and what must survive that."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from crl_lightning.methods import LatentClass, SimCLR
from tests.support import QUICK, read_metrics

TIMED = ("train/images_per_s", "train/data_wait", "train/saving_s", "data_wait/", "time/")


class Signalling:
    """Sends the signals of $SIGNALS: a JSON list of [rank, step, signal, to the whole group].

    With $PAUSE, a step and a path, rank 0 makes that file in that step, and waits until it is gone.
    """

    def compute_loss(self, views):
        for rank, step, number, group in json.loads(os.environ.get("SIGNALS", "[]")):
            if (rank, step) == (self.global_rank, self.global_step + 1):
                os.kill(0 if group else os.getpid(), number)
        step, _, path = os.environ.get("PAUSE", "0").partition(" ")
        if (self.global_rank, self.global_step + 1) == (0, int(step)):
            Path(path).touch()
            wait_until(lambda: not Path(path).exists())
        if folder := os.environ.get("VIEWS"):
            torch.save(views.clone(), Path(folder, f"{self.global_step}-{self.global_rank}"))
        return super().compute_loss(views)


class Pairs(Signalling, SimCLR):
    pass


class Groups(Signalling, LatentClass):
    pass


STOPPABLE = {
    **QUICK,
    "method": "tests.stopping.Pairs",
    "encoder": "tests.support.TinyNet",
    "encoder_args": {"dropout": 0.3},
    "image_size": 8,
    "batch_size": 16,  # four steps an epoch on `photos`
    "max_steps": 14,
    "trainer.log_every_n_steps": 4,
    "monitor.every_n_steps": 5,
}


@contextmanager
def stopped_at(monkeypatch, step, rank=0):
    """What runs meanwhile must get SIGTERM during `step`, and exit with 143."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setenv("SIGNALS", json.dumps([[rank, step, signal.SIGTERM, False]]))
        yield
    assert stop.value.code == 143


def outcome(run):
    """Everything about a finished run but its times."""
    saved = torch.load(Path(run) / "last.ckpt", weights_only=True)
    moments = saved["optimizer_states"][0]["state"].values()
    rows = [*read_metrics(run), json.loads(Path(run, "summary.json").read_text())]
    return {
        "tensors": [t.tolist() for part in (saved["state_dict"], *moments) for t in part.values()],
        "rows": [{k: v for k, v in row.items() if not k.startswith(TIMED)} for row in rows],
        "verdicts": json.loads(Path(run, "findings.json").read_text())["verdicts"],
    }


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def group_is_gone(process):
    listing = subprocess.run(["ps", "-eo", "pgid=,stat="], capture_output=True, text=True).stdout
    rows = [line.split() for line in listing.splitlines()]
    return not any(int(group) == process.pid and state[0] != "Z" for group, state in rows)
