"""The GPU's figures and then the CUDA tests, sized for ten minutes on an H100 with 16 cores.

python benchmarks/gpu.py CIFAR10_FOLDER

The parts run in order of importance, each in a process of its own and within its own time, so one
that fails or hangs costs only itself. On an emulated GPU they run at a tiny size, and no time or
rate is printed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from common import ENVIRONMENT, crl, rate_of_run, summary, take_turns
from PIL import Image

HERE = Path(__file__).parent
EMULATED = "fakegpu" in sys.modules
PHOTOS, TILES = 32 if EMULATED else 4096, 12


def report(name: str, value: float, form: str, target: str = "") -> None:
    figure = "ran, but an emulator gives no figure" if EMULATED else form.format(value)
    print(f"{name}: {figure}{f' (target: {target})' * bool(target)}", flush=True)


def write_mosaics(data: Path, folder: Path) -> Path:
    """JPEG files of 384 pixels, each of 144 test images. They serve for speed alone."""
    paths = sorted(data.glob("test/*/*"))[::5]
    tiles = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    folder.mkdir()

    def write(index: int) -> None:
        chosen = tiles[np.random.default_rng(index).integers(len(tiles), size=(TILES, TILES))]
        mosaic = chosen.transpose(0, 2, 1, 3, 4).reshape(TILES * tiles.shape[1], -1, 3)
        Image.fromarray(mosaic).save(folder / f"{index}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(PHOTOS)))
    return folder


def rate_of(data: Path, job: str, name: str) -> float:
    job = f"{'emulated' if EMULATED else 'gpu'}_{job}"
    (rate,) = take_turns([name], 1, HERE / "training.py", data, "--job", job)[name]
    report(name, rate, "{:,.0f} images/s")
    return rate


def recipe(data: Path, scratch: Path, flags: list[str]) -> None:
    """The recipe cifar10_gpu, as one command."""
    out, tiny = scratch / "run", ["--batch_size", 16, "--max_steps", 3] * EMULATED
    command = "--config", "cifar10_gpu", "--data", data, "--out", out, "--devices", 1
    finished = crl(*command, *tiny, *flags)
    rate = rate_of_run(out, warmup=1 if EMULATED else 50)
    report("training", rate, "{:,.0f} images/s", "25,000")
    report("kNN", summary(out)["knn/top1"], "{:.2%}", "85%")
    report("linear probe", summary(out)["probe/top1"], "{:.2%}")
    report("the whole command", finished.seconds, "{:.0f} s", "300 s")
    if not EMULATED:
        print(finished.output[finished.output.index("Took") :], flush=True)


def lightly(data: Path, scratch: Path, flags: list[str]) -> None:
    """ResNet-18 at 32 pixels, beside lightly."""
    ours = rate_of(data, "resnet18", "crl")
    for name in ("lightly in memory", "lightly plain"):
        report(f"crl over {name}", ours / rate_of(data, "resnet18", name), "{:.2f}x", "3x")


def resnet50(data: Path, scratch: Path, flags: list[str]) -> None:
    """ResNet-50 at 224 pixels, beside the bare model."""
    photos = write_mosaics(data, scratch / "photos")
    ours, bare = (rate_of(photos, "resnet50", name) for name in ("crl", "bare model"))
    report("crl over the bare model", ours / bare, "{:.0%}", "90%")


def tests(data: Path, scratch: Path, flags: list[str]) -> None:
    """The tests that need a GPU."""
    processes = min(10, os.process_cpu_count())
    command = f"-m pytest -q --tb=short -n {processes} -m gpu" + " tests/test_cuda.py" * EMULATED
    variables = ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    sys.exit(subprocess.call([sys.executable, *command.split()], cwd=HERE.parent, env=variables))


# Each part, with the seconds after which it is taken to hang.
PARTS = {
    part.__name__: (part, 3600 if EMULATED else seconds)
    for part, seconds in [(recipe, 420), (lightly, 180), (resnet50, 240), (tests, 300)]
}


def run_part(name: str, data: Path, scratch: Path, flags: list[str]) -> bool:
    """Return whether the part succeeded. Whatever it started ends with it."""
    part, seconds = PARTS[name]
    print(f"\n== {name}: {part.__doc__}", flush=True)
    command = [sys.executable, __file__, data, "--only", name, "--scratch", scratch, *flags]
    with subprocess.Popen(command, env=ENVIRONMENT, process_group=0) as process:
        try:
            outcome = process.wait(seconds) and f"status {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = f"no end after {seconds} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if outcome:
        print(f"FAILED: {name}, with {outcome}", flush=True)
    return not outcome


def prepare_emulation(data: Path, folder: Path) -> Path:
    """Have compiled code run without Triton, and return a copy of 200 of the images."""
    ENVIRONMENT["FAKE_GPU_IMPORT"] = "tests.emulated_compiler"
    ENVIRONMENT["PYTHONPATH"] += f"{os.pathsep}{HERE.parent}"
    for classes in data.glob("*/*/"):
        (target := folder / classes.relative_to(data)).mkdir(parents=True)
        for path in sorted(classes.iterdir())[:10]:
            shutil.copy(path, target)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the recipe.", allow_abbrev=False
    )
    parser.add_argument("data", type=Path, help="class folders under train/ and test/")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", choices=PARTS, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    (arguments, flags), started = parser.parse_known_args(), time.perf_counter()
    if arguments.only:
        PARTS[arguments.only][0](arguments.data, arguments.scratch, flags)
        return
    with tempfile.TemporaryDirectory() as folder:
        scratch, data = Path(folder), arguments.data
        ENVIRONMENT["CRL_CACHE_DIR"] = str(scratch / "cache")
        data = prepare_emulation(data, scratch / "few") if EMULATED else data
        failed = [name for name in arguments.parts if not run_part(name, data, scratch, flags)]
    print()
    report("all parts", time.perf_counter() - started, "{:.0f} s")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
