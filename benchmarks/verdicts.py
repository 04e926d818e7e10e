"""The verdict on real runs, healthy and broken on purpose: its misses and its false alarms.

python benchmarks/verdicts.py DATA --steps 300 [--config RECIPE]
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections import Counter
from pathlib import Path

from common import print_table
from torch import nn

import crl_lightning as crl
from crl_lightning.errors import Diverged


class Constant(nn.Module):
    """Gives every image the same features."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 64)

    def forward(self, images):
        return self.layer(0 * images.mean(dim=(2, 3)))


FAULTS = {
    "healthy": {},
    "healthy, latent classes": {"method.name": "latent_class"},
    "zero rate": {"optimizer.lr": 0},
    "rate x 1,000": {"optimizer.lr": 4},
    "rate x 100,000": {"optimizer.lr": 400},
    "no augmentation": {"views.enabled": False},
    "constant encoder": {"encoder": Constant()},
}
QUIET = {"wandb.mode": "disabled", "trainer.progress": False}


def judge(out, **settings):
    """The run's verdicts, and its probe's gain on the reported split."""
    gain = None
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Diverged):
        summary = crl.pretrain(out=out, **QUIET, **settings).summary
        gain = 100 * (summary["probe/top1"] - summary["untrained/probe/top1"])
    return json.loads((out / "findings.json").read_text())["verdicts"], gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--config")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    arguments = parser.parse_args()
    common = {"config": arguments.config, "data": arguments.data, "epochs": None}
    common |= {"max_steps": arguments.steps, "monitor.every_n_steps": arguments.steps // 6}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, fault in FAULTS.items():
            runs = [
                judge(
                    Path(arguments.keep or scratch, f"{name}-{seed}"), seed=seed, **common, **fault
                )
                for seed in range(arguments.seeds)
            ]
            finals = Counter(verdicts[-1]["state"] for verdicts, _ in runs)
            checks = [verdict["bad"] for verdicts, _ in runs for verdict in verdicts]
            rows.append(
                [
                    name,
                    ", ".join(f"{count} {state}" for state, count in finals.most_common()),
                    f"{sum(verdicts[-1]['bad'] for verdicts, _ in runs)} of {len(runs)}",
                    f"{sum(checks)} of {len(checks)}",
                    ", ".join("none" if gain is None else f"{gain:+.1f}" for _, gain in runs),
                ]
            )
    print_table(
        ["run", "final verdicts", "ending in alarm", "checks in alarm", "probe's gain"], rows
    )


if __name__ == "__main__":
    main()
