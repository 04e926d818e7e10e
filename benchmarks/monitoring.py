"""What watching a run costs, and the bounds and certificates that it ends with.

python benchmarks/monitoring.py DATA --epochs 15
"""

import argparse
import functools
import tempfile
import time
from collections import Counter

from common import print_table

import crl_lightning as crl
from crl_lightning.callbacks import Monitor
from crl_lightning.reporting.glossary import ALL_CLASSES, CERTIFICATES, LADDER, VIEWS, show
from crl_lightning.workflows import output, scoring

TIMED = {
    "monitoring": (Monitor, "on_train_start", "on_train_batch_end", "on_train_end"),
    "final scoring": (scoring.Assessment, "__call__"),
    "of which bounds and certificates": (scoring.Assessment, "_bounds", "_certificates"),
    "report": (output, "write_report"),
}
seconds = Counter()


def timed(part, function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[part] += time.perf_counter() - started
        return result

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--encoder")
    parser.add_argument("--out")
    arguments = parser.parse_args()
    for part, (owner, *names) in TIMED.items():
        for name in names:
            setattr(owner, name, timed(part, getattr(owner, name)))
    with tempfile.TemporaryDirectory() as scratch:
        settings = vars(arguments) | {"out": arguments.out or scratch, "wandb.mode": "offline"}
        run = timed("whole run", crl.pretrain)(**settings)
        summary = run.summary
    print_table(
        ["part", "seconds", "share"],
        [[part, f"{s:.1f}", f"{s / seconds['whole run']:.1%}"] for part, s in seconds.items()],
    )
    names = ["temperature", *LADDER, *ALL_CLASSES.rows, *VIEWS.rows]
    rows = [[n, show(summary, f"bound/{n}"), show(summary, f"bound/best/{n}")] for n in names]
    print_table(["bound", "training", "best"], rows)
    print_table(
        ["certificate", "observed", "certified"],
        [
            [n, *(f"{summary[f'certificate/{n}{end}']:.4f}" for end in ("_observed", ""))]
            for n in CERTIFICATES
        ],
    )


if __name__ == "__main__":
    main()
