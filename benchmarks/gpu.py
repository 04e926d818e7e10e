"""The CUDA tests and the GPU's figures, sized for ten minutes on an H100 with 16 cores.

python benchmarks/gpu.py CIFAR10_FOLDER
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import ENVIRONMENT, crl, print_rates, print_table, rate_of_run, summary, take_turns
from PIL import Image

HERE = Path(__file__).parent
PARTS = ("tests", "resnet50", "resnet18")
PHOTOS, TILES = 4096, 12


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


def rates_of(data: Path, job: str, *names: str) -> dict[str, list[float]]:
    return take_turns(names, 1, HERE / "training.py", data, "--job", job)


def tests() -> int:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "10", "tests/test_cuda.py"]
    return subprocess.run(
        command, cwd=HERE.parent, env=ENVIRONMENT | {"OMP_NUM_THREADS": "2"}
    ).returncode


def resnet18(data: Path, out: Path, flags: list[str]) -> None:
    finished = crl("--config", "cifar10_gpu", "--data", data, "--out", out, "--devices", 1, *flags)
    scores = summary(out)
    row = [f"{finished.seconds:.0f} s", *(f"{scores[f'{n}/top1']:.2%}" for n in ("knn", "probe"))]
    print_table(["cifar10_gpu, whole command", "kNN", "probe"], [row])
    print(finished.output[finished.output.index("Took") :], flush=True)
    rates = {"crl": [rate_of_run(out, warmup=50)]}
    rates |= rates_of(data, "gpu_resnet18", "lightly plain", "lightly in memory")
    print_rates("ResNet-18 at 32 pixels", rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the recipe.")
    parser.add_argument("data", type=Path, help="class folders under train/ and test/")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    (arguments, flags), started, status = parser.parse_known_args(), time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ENVIRONMENT["CRL_CACHE_DIR"] = str(scratch / "cache")
        with ThreadPoolExecutor() as pool:  # nothing is timed yet
            tested = pool.submit(tests) if "tests" in arguments.parts else None
            if "resnet50" in arguments.parts:
                photos = write_mosaics(arguments.data, scratch / "photos")
                rates_of(photos, "gpu_resnet50", "crl")  # fills the compiler's cache
            status = tested.result() if tested else 0
        if "resnet50" in arguments.parts:
            rates = rates_of(photos, "gpu_resnet50", "crl", "bare model")
            print_rates("ResNet-50 at 224 pixels", rates)
        if "resnet18" in arguments.parts:
            resnet18(arguments.data, scratch / "run", flags)
    print(f"{time.perf_counter() - started:.0f} s in all")
    sys.exit(status)


if __name__ == "__main__":
    main()
