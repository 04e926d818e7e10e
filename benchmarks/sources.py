"""The same images as each kind of source: the seconds to open them, and to inspect them.

    python benchmarks/sources.py CIFAR10_FOLDER

Each is timed with 6,000 images and with all 60,000, starting from an empty cache.
"""

import argparse
import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from common import print_table, run
from PIL import Image

OPEN = """
import sys, time
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from crl_lightning.data.indexing.data_index import open_index
started = time.perf_counter()
source = ImageFolder(sys.argv[1], ToTensor()) if sys.argv[2] == "Dataset" else sys.argv[1]
data_index = open_index(source)
print(time.perf_counter() - started, data_index.images.pixels.sum())
"""


def write_sources(paths: list[Path], folder: Path) -> dict[str, Path]:
    labels = [path.parent.name for path in paths]
    for index, (path, label) in enumerate(zip(paths, labels, strict=True)):
        (folder / "files" / label).mkdir(parents=True, exist_ok=True)
        (folder / "files" / label / f"{index}.jpg").write_bytes(path.read_bytes())
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    np.savez_compressed(folder / "all.npz", images=images, labels=labels)
    (folder / "shards").mkdir()
    for shard, rows in enumerate(np.array_split(range(len(paths)), 10)):
        with tarfile.open(folder / "shards" / f"{shard}.tar", "w") as archive:
            for row in rows:
                for suffix, content in (
                    ("jpg", paths[row].read_bytes()),
                    ("cls", labels[row].encode()),
                ):
                    entry = tarfile.TarInfo(f"{row}.{suffix}")
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))
    names = {"folder": "files", "npz": "all.npz", "shards": "shards", "Dataset": "files"}
    return {kind: folder / name for kind, name in names.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    paths, rows = sorted(parser.parse_args().data.rglob("*.jpg")), []
    for chosen in (paths[::10], paths):
        with tempfile.TemporaryDirectory() as name:
            sources, totals = write_sources(chosen, Path(name)), set()
            for kind, source in sources.items():
                opened = run("-c", OPEN, source, kind, CRL_CACHE_DIR=f"{name}/open-{kind}")
                seconds, total = opened.output.split()
                totals.add(total)
                row = [kind, f"{len(chosen):,}", f"{float(seconds):.1f} s", ""]
                if kind != "Dataset":
                    flags = "inspect", "--data", source, "--out", name
                    done = run("-m", "crl_lightning", *flags, CRL_CACHE_DIR=f"{name}/{kind}-cache")
                    row[-1] = f"{done.seconds:.1f} s, {done.peak_gb:.1f} GB"
                rows.append(row)
            assert len(totals) == 1, "the sources gave different pixels"
    print_table(["source", "images", "open", "crl inspect"], sorted(rows, key=lambda row: row[0]))


if __name__ == "__main__":
    main()
