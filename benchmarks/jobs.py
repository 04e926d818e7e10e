"""Whole commands with default settings: wall time, peak memory, and scores beside untrained.

python benchmarks/jobs.py FOLDER [FOLDER ...] --epochs 5
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import crl, print_table, summary

SCORES = ("probe/top1", "knn/top1", "fewshot/1", "fewshot/5")


def measure(title: str, commands: dict[Path, list[object]]) -> list[str]:
    """One row: the mean over `commands`, each given with its --out."""
    finished = [crl(*command, "--out", out) for out, command in commands.items()]
    row = [title, f"{statistics.mean(f.seconds for f in finished):.0f} s"]
    row.append(f"{max(f.peak_gb for f in finished):.1f} GB")
    summaries = [summary(out) for out in commands if out.is_dir()]
    for name in SCORES:
        means = [
            statistics.mean(s[key] for s in summaries)
            for key in (name, f"untrained/{name}")
            if summaries
        ]
        row.append(" / ".join(f"{100 * mean:.1f}" for mean in means))
    saving = sum(s.get("train/saving_s", 0) for s in summaries) / sum(f.seconds for f in finished)
    return [*row, f"{saving:.2%}" if saving else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="*", help="labelled folders; none for the digits"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), []

        def seeds(title: str, *flags: object) -> dict[Path, list[object]]:
            return {
                scratch / f"{title}-{seed}": [*flags, "--seed", seed]
                for seed in range(arguments.seeds)
            }

        if not arguments.folders:
            rows.append(measure("digits, no arguments", seeds("digits")))
        for folder in arguments.folders:
            title, data = folder.name, ["--data", folder]
            flags = [*data, "--epochs", arguments.epochs]
            first = scratch / f"{title}-0"
            rows += [
                measure(f"{title}, `simclr`", seeds(title, *flags)),
                measure(
                    f"{title}, `--devices 2`", {scratch / f"{title}-two": [*flags, "--devices", 2]}
                ),
                measure(
                    f"{title}, `latent_class` (used labels)",
                    {scratch / f"{title}-latent": [*flags, "--method", "latent_class"]},
                ),
                measure(
                    f"{title}, `crl probe`", {scratch / f"{title}-probe": ["probe", first, *data]}
                ),
                measure(
                    f"{title}, `crl embed`", {scratch / f"{title}.npz": ["embed", first, *data]}
                ),
            ]
        print_table(["job", "time", "peak", *SCORES, "saving"], rows)


if __name__ == "__main__":
    main()
