"""The bounds and certificates that a run ends with.

python benchmarks/certificates.py DATA --epochs 15
"""

import argparse
import tempfile

from common import print_table

import crl_lightning as crl
from crl_lightning.reporting.glossary import ALL_CLASSES, CERTIFICATES, LADDER, VIEWS, show


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--encoder")
    parser.add_argument("--out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = vars(arguments) | {"out": arguments.out or scratch, "wandb.mode": "offline"}
        summary = crl.pretrain(**settings).summary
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
