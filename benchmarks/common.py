"""What the benchmarks share. Every contestant runs in a process of its own."""

import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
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


def logged_rate(warmup: int, *flags: Any) -> float:
    """A pretraining's rate after `warmup` steps, with input, views, logging, checks and saving."""
    with tempfile.TemporaryDirectory() as out:
        output = crl(*flags, "--out", out, "--devices", 1).output
        if "fakegpu" not in sys.modules:  # an emulator's times mean nothing
            print(*(line for line in output.splitlines() if line[:4] == "Took"), file=sys.stderr)
        return rate_of_run(Path(out), warmup)


def rate_of_run(folder: Path, warmup: int) -> float:
    """The same of a finished run."""
    with open(folder / "metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["train/images_per_s"]]
    windows = [
        (int(row["step"]) - int(previous["step"]), float(row["train/images_per_s"]))
        for previous, row in itertools.pairwise(rows)
        if int(previous["step"]) >= warmup
    ]
    return sum(steps for steps, _ in windows) / sum(steps / rate for steps, rate in windows)


def per_second(step: Callable[[], int], warmup: int, seconds: float) -> float:
    """The items a second of `step`, which returns how many it handled."""
    for _ in range(warmup):
        step()
    items, started = 0, _now()
    while time.perf_counter() - started < seconds:
        items += step()
    return items / (_now() - started)


def _now() -> float:
    """The time, once any GPU has caught up."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def bare_rate(model, loss: Callable, batch: int, device: str, warmup: int, seconds: float) -> float:
    """Examples a second of `loss`, its gradient and AdamW, with every saving that `crl` has."""
    import torch

    from crl_lightning.engine.process import reusing_memory
    from crl_lightning.losses.precision import has_fast_bf16

    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=has_fast_bf16(device)):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    with reusing_memory():
        return per_second(step, warmup, seconds)


def take_turns(
    names: Sequence[str], rounds: int, *command: Any, **variables: str
) -> dict[str, list[float]]:
    """The rates that `command --only NAME` prints last, for each name in turn, in rounds."""
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _, name in itertools.product(range(rounds), names):
        rates[name].append(float(run(*command, "--only", name, **variables).output.split()[-1]))
    return rates


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def print_rates(title: str, rates: dict[str, list[float]], things: str = "images") -> None:
    """The medians of `take_turns`, each beside that of "crl"."""
    ours, rows = statistics.median(rates["crl"]), []
    for name, values in rates.items():
        rate, span = statistics.median(values), f"{min(values):,.0f} to {max(values):,.0f}"
        rows.append([name, f"{rate:,.0f}", span, f"{ours / rate:.2f}x"])
    print_table([title, f"{things}/s", "range", "crl's ratio"], rows)
