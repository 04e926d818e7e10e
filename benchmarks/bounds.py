"""Time and memory of every bound, through the library and through `crl diagnose`.

python benchmarks/bounds.py [--rows 5000 50000 500000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import crl, print_table, run

WIDTH, CLASSES = 128, 1000


def library(file: Path) -> None:
    """Print the seconds for all bounds at a given temperature and at the best."""
    import torch

    from crl_lightning.theory import all_bounds, best_temperature

    embeddings, labels = (torch.from_numpy(np.load(file)[n]) for n in ("embeddings", "labels"))
    started = time.perf_counter()
    for temperature in (0.2, best_temperature(embeddings, labels)):
        all_bounds(embeddings, labels, temperature, k=510)
    print(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5000, 50_000, 500_000])
    parser.add_argument("--library", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.library:
        return library(arguments.library)
    table, rng = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for rows in arguments.rows:
            file, labels = Path(scratch, f"{rows}.npz"), rng.integers(CLASSES, size=rows)
            labels[: 2 * CLASSES] = np.arange(2 * CLASSES) % CLASSES
            values = 2 * rng.standard_normal((rows, WIDTH), np.float32)
            values += rng.standard_normal((CLASSES, WIDTH), np.float32)[labels]
            values /= np.linalg.norm(values, axis=1, keepdims=True)
            np.savez(file, embeddings=values, labels=labels)
            del values
            inner = run(__file__, "--library", file)
            flags = ["--embeddings", file, "--temperature", 0.2, "--out", file.with_suffix("")]
            whole = crl("diagnose", *flags)
            table.append(
                [
                    f"{rows:,}",
                    f"{float(inner.output):.1f} s, {inner.peak_gb:.1f} GB",
                    f"{whole.seconds:.1f} s, {whole.peak_gb:.1f} GB",
                ]
            )
    return print_table(["rows", "library", "crl diagnose"], table)


if __name__ == "__main__":
    main()
