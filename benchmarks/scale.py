"""Start-up and memory as the number of files grows.

    python benchmarks/scale.py CIFAR10_FOLDER SCRATCH_FOLDER

SCRATCH_FOLDER gets a million distinct JPEG files (4 GB), which later runs of this script reuse.
They are CIFAR-10's, each with a serial number appended. Linux only.
"""

import argparse
import csv
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENVIRONMENT, print_table, run

COUNTS = (1000, 10_000, 100_000, 1_000_000)
SCAN = """
import sys, time
from crl_lightning.data.indexing.data_index import open_index
started = time.perf_counter()
open_index(sys.argv[1])
print(time.perf_counter() - started)
"""


def write_files(cifar: Path, scratch: Path) -> None:
    """A manifest with labels for each of `COUNTS`, each a part of the next."""
    if (scratch / f"{COUNTS[-1]}.csv").exists():
        return
    sources = sorted(cifar.rglob("*.jpg"), key=lambda path: path.name)
    contents, rows = [path.read_bytes() for path in sources], []
    for index in range(COUNTS[-1]):
        path, source = f"{index // 1000:03}/{index:07}.jpg", index % len(sources)
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / path).write_bytes(contents[source] + str(index).encode())
        rows.append([path, sources[source].parent.name])
    for count in COUNTS:
        with (scratch / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["path", "label"], *rows[:count]])
    os.sync()
    time.sleep(5)  # a scan does not remember files that were changed just before it


def forget(manifest: Path) -> None:
    """Drop its files from the system's memory, so that they are read from the disk."""
    with manifest.open() as rows:
        for row in csv.DictReader(rows):
            file = os.open(f"{manifest.parent}/{row['path']}", os.O_RDONLY)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(file)


def latest_step(out: Path) -> int:
    if not (out / "metrics.csv").exists():
        return 0
    with (out / "metrics.csv").open() as file:
        return max((int(row["step"]) for row in csv.DictReader(file)), default=0)


def worker_megabytes(command: int) -> float:
    """The most memory that one of the command's forks holds alone."""
    own, sizes = Path(f"/proc/{command}/cmdline").read_bytes(), [0]
    for child in Path(f"/proc/{command}/task/{command}/children").read_text().split():
        if Path(f"/proc/{child}/cmdline").read_bytes() == own:
            lines = Path(f"/proc/{child}/smaps_rollup").read_text().splitlines()
            sizes.append(sum(int(line.split()[1]) for line in lines if line.startswith("Private")))
    return max(sizes) * 1024 / 1e6


def train(manifest: Path, cache: str, steps: list[int]) -> tuple[float, list[float]]:
    """With default settings: the seconds to the first step, and a worker's memory at `steps`."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "crl_lightning", "--data", manifest, "--out", out]
        started, first, sizes = time.perf_counter(), 0.0, []
        with subprocess.Popen(
            [*command, "--devices", "1", "--trainer.progress", "false"],
            env=ENVIRONMENT | {"CRL_CACHE_DIR": cache},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            try:
                for step in [1, *steps]:
                    while latest_step(Path(out)) < step:
                        assert process.poll() is None, "the command ended early"
                        time.sleep(0.5 if first else 0.05)
                    first = first or time.perf_counter() - started
                    sizes.append(worker_megabytes(process.pid))
            finally:
                os.killpg(process.pid, signal.SIGKILL)
        return first, sizes[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--steps", type=int, nargs="*", default=[100, 500, 1000, 2000])
    arguments = parser.parse_args()
    write_files(arguments.cifar, arguments.scratch)
    rows = []
    for count in COUNTS:
        manifest = arguments.scratch / f"{count}.csv"
        with tempfile.TemporaryDirectory() as cache:
            forget(manifest)
            scans = [run("-c", SCAN, manifest, CRL_CACHE_DIR=cache).output for _ in range(2)]
        with tempfile.TemporaryDirectory() as cache:
            forget(manifest)
            first, _ = train(manifest, cache, [])
            again, sizes = train(manifest, cache, arguments.steps * (count == COUNTS[-1]))
        rows.append([f"{count:,}", *(f"{float(each):.2f} s" for each in (*scans, first, again))])
    print_table(["files", "scan", "second scan", "first step", "first step, second start"], rows)
    print_table(["step", *map(str, arguments.steps)], [["worker", *(f"{s:.0f} MB" for s in sizes)]])


if __name__ == "__main__":
    main()
