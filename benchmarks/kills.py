"""Kill a run at random moments, run the same command again, and compare it with a straight run.

python benchmarks/kills.py CIFAR10_FOLDER/test [--kills 50]

Each trial is one run with one kill. Trials take turns between one and two processes, SimCLR and
latent classes, TERM and KILL, and moments that are random or inside a save. There is a loader
worker, BatchNorm and dropout, and W&B logs offline.
"""

import argparse
import csv
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from common import ENVIRONMENT, print_table
from torch import nn

TIMED = ("train/images_per_s", "train/data_wait", "train/saving_s", "data_wait/", "time/")
ARRANGEMENTS = [(1, "simclr"), (2, "latent_class"), (2, "simclr"), (1, "latent_class")]


class Net(nn.Sequential):
    def __init__(self) -> None:
        first = [nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.2)]
        super().__init__(*first, nn.Conv2d(16, 32, 4, 4), nn.Flatten())


def start(data: Path, out: Path, ranks: int, method: str) -> subprocess.Popen:
    flags = (
        f"--encoder kills.Net --devices {ranks} --method {method} --batch_size 32 --max_steps 90"
    )
    flags += " --trainer.accelerator cpu --trainer.workers 1 --trainer.log_every_n_steps 4"
    flags += " --monitor.every_n_steps 30 --checkpoint.every_seconds 0.1 --trainer.progress false"
    return subprocess.Popen(
        [sys.executable, "-m", "crl_lightning", "--data", data, "--out", out, *flags.split()],
        cwd=Path(__file__).parent,
        env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def outcome(out: Path) -> dict:
    """All that must be equal, bit for bit."""
    saved = torch.load(out / "last.ckpt", weights_only=True)
    moments = saved["optimizer_states"][0]["state"].values()
    tensors = [t for part in (saved["state_dict"], *moments) for t in part.values()]
    with (out / "metrics.csv").open() as file:
        rows = [*csv.DictReader(file), json.loads((out / "summary.json").read_text())]
    return {
        "tensors": [tensor.numpy().tobytes() for tensor in tensors],
        "rows": [{k: v for k, v in row.items() if not k.startswith(TIMED)} for row in rows],
        "verdicts": json.loads((out / "findings.json").read_text())["verdicts"],
    }


def processes_of(leader: subprocess.Popen) -> list[int]:
    rows = subprocess.check_output(["ps", "-eo", "pid=,pgid=,stat="], text=True).splitlines()
    return [int(p) for p, g, s in map(str.split, rows) if int(g) == leader.pid and s[0] != "Z"]


def wait_for(out: Path, pattern: str, process: subprocess.Popen) -> None:
    while process.poll() is None and not any(out.glob(pattern)):
        time.sleep(0.0002)


def timeline(process: subprocess.Popen, out: Path) -> list[float]:
    """The seconds to the first save, the last save and the summary."""
    started, saves, version = time.monotonic(), [], None
    while not (out / "summary.json").exists():
        assert process.poll() is None, "the straight run failed"
        path = out / "last.ckpt"
        if path.exists() and version != (version := path.stat().st_mtime_ns):
            saves.append(time.monotonic() - started)
        time.sleep(0.02)
    return [saves[0], saves[-1], time.monotonic() - started]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of small images")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, tally, straight = random.Random(arguments.seed), Counter(), {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder in sorted(arguments.folder.iterdir())[:4]:  # ten steps an epoch
            (scratch / "data" / folder.name).mkdir(parents=True)
            for path in sorted(folder.iterdir())[:110]:
                shutil.copy(path, scratch / "data" / folder.name)
        for trial in itertools.count():
            if sum(tally.values()) == arguments.kills:
                break
            arrangement, out = ARRANGEMENTS[trial % 4], scratch / str(trial)
            if arrangement not in straight:
                process = start(scratch / "data", scratch / f"straight{trial}", *arrangement)
                times = timeline(process, scratch / f"straight{trial}")
                assert process.wait() == 0
                straight[arrangement] = times, outcome(scratch / f"straight{trial}")
            (first, last, end), expected = straight[arrangement]
            number = (signal.SIGTERM, signal.SIGKILL)[trial // 4 % 2]
            moment = ("training", "saving", "any time")[trial % 3]

            process = start(scratch / "data", out, *arrangement)
            if moment == "any time":
                time.sleep(rng.uniform(0, end))
            else:
                wait_for(out, "last.ckpt", process)
                time.sleep(rng.uniform(0, last - first))
            if moment == "saving":
                wait_for(out, ".last.ckpt.*.partial", process)
            if (out / "summary.json").exists():  # too late to count
                process.wait()
                continue
            rng.choice([os.kill, os.killpg])(process.pid, number)
            status = process.wait(120)
            torn = any(out.glob(".last.ckpt.*.partial"))
            again = start(scratch / "data", out, *arrangement).wait()
            found = outcome(out) if again == 0 else {}
            faults = [part for part in expected if found.get(part) != expected[part]]
            faults += [f"status {status}"] * (status not in (128 + number, -number))
            faults += ["left behind"] * bool(processes_of(process) or [*out.glob(".*.partial")])
            print(trial, arrangement, number.name, moment, "torn" * torn, faults, file=sys.stderr)
            tally[number.name, arrangement[0], moment, not faults] += 1
    kinds = sorted({key[:3] for key in tally})
    rows = [[*kind, tally[*kind, True] + tally[*kind, False], tally[*kind, True]] for kind in kinds]
    print_table(["Signal", "Processes", "Moment", "Kills", "Identical"], rows)
    sys.exit(any(not key[3] for key in tally))


if __name__ == "__main__":
    main()
