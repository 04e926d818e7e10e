"""What the benchmarks share. Every contestant runs in a process of its own."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# No version checks and no W&B account: the benchmarks stay off the network.
ENVIRONMENT = os.environ | {
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "offline",
}


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_gb: float


def run(*arguments: Any, **variables: str) -> Finished:
    """Run Python with `arguments`. The peak is the resident size of its largest process."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=ENVIRONMENT | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return Finished(output, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


def crl(*arguments: Any) -> Finished:
    """Run the command line."""
    return run("-m", "crl_lightning", *arguments, "--trainer.progress", "false")


def summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "summary.json").read_text())


def per_second(step: Callable[[], int], warmup: int, seconds: float) -> float:
    """The items a second of `step`, which finishes its work and returns how many it handled."""
    for _ in range(warmup):
        step()
    items, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        items += step()
    return items / (time.perf_counter() - started)


def take_turns(
    names: Sequence[str], rounds: int, *command: Any, **variables: str
) -> dict[str, list[float]]:
    """The rates that `command --only NAME` prints, for each name in turn, round after round."""
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _, name in itertools.product(range(rounds), names):
        rates[name].append(float(run(*command, "--only", name, **variables).output))
    return rates


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
