"""How many planted copies are joined, how many distinct inputs are, and what the search costs.

python benchmarks/copies.py planted IMAGENETTE_FOLDER
python benchmarks/copies.py distinct SOURCE ...
python benchmarks/copies.py scale CIFAR10_FOLDER --counts 100000 1000000
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_table
from PIL import Image

from crl_lightning.data.indexing.data_index import DataIndex, Rules, open_index
from crl_lightning.data.near.search import find_near_copies
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.data.splitting.units import link

PLANTED = 1000


def sets_of(*data_indexes: DataIndex) -> list[np.ndarray]:
    """Return a number for each row of each catalogue, which its near copies share."""
    found = find_near_copies(data_indexes, SplitRecord.empty())
    sets = link(len(found.hashes), np.searchsorted(found.hashes, found.pairs))
    return [sets[np.searchsorted(found.hashes, data_index.hashes)] for data_index in data_indexes]


def planted(source: str, scratch: Path) -> None:
    """Copies at half to twice the size and JPEG quality 60 to 95, some shifted by up to 3%."""
    originals, rng, rows = open_index(source), np.random.default_rng(1), []
    for title, most_shift in (("Resized and recompressed", 0), ("And shifted", 0.03)):
        (folder := scratch / title).mkdir()
        chosen = rng.choice(len(originals), min(PLANTED, len(originals)), replace=False)
        for number, row in enumerate(chosen.tolist()):
            pixels = originals.images.open(row)
            shift = (rng.uniform(-most_shift, most_shift, 2) * pixels.shape[:2]).round().astype(int)
            places = [
                (np.arange(n) + by).clip(0, n - 1)
                for n, by in zip(pixels.shape, shift, strict=False)
            ]
            image, scale = Image.fromarray(pixels[np.ix_(*places)]), 2 ** rng.uniform(-1, 1)
            image = image.resize([round(scale * side) for side in image.size])
            image.save(folder / f"{number:04}.jpg", quality=int(rng.integers(60, 96)))
        own, theirs = sets_of(originals, open_index(folder))
        rows.append([title, f"{(own[chosen] == theirs).mean():.1%}"])
    print_table([f"{len(chosen):,} copies among {len(originals):,} images", "Joined"], rows)


def timed(source: str, scratch: Path) -> list[str]:
    """Return the share that is joined, and the seconds without and with a search, at two starts.

    The scan makes most signatures, so a scan that makes none is the baseline.
    """
    open_index(source, rules=Rules(sign=False))  # so that neither pays for the disk or imports
    seconds, caches = [], [tempfile.mkdtemp(dir=scratch) for _ in range(2)]
    for search in (False, True) * 2:
        os.environ["CRL_CACHE_DIR"], started = caches[search], time.perf_counter()
        data_index = open_index(source, rules=Rules(sign=search))
        if search:
            (sets,) = sets_of(data_index)
        seconds.append(time.perf_counter() - started)
    sets = sets[np.unique(data_index.pictures, return_index=True)[1]]  # exact copies count once
    joined = (np.bincount(sets)[sets] > 1).mean()
    return [f"{len(data_index):,}", f"{joined:.2%}", *(f"{each:.2f} s" for each in seconds)]


def write_blends(source: str, count: int, folder: Path) -> str:
    """Write distinct JPEG files, each the mean of one image and of another that is turned."""
    images, rng = open_index(source).images, np.random.default_rng(0)
    for number, (first, second) in enumerate(rng.integers(len(images), size=(count, 2)).tolist()):
        (parent := folder / f"{number % 100}").mkdir(parents=True, exist_ok=True)
        blend = images.open(first) // 2 + np.rot90(images.open(second), number) // 2
        Image.fromarray(blend).save(parent / f"{number}.jpg", quality=90)
    time.sleep(4)  # the scan does not remember files that have only just been written
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["planted", "distinct", "scale"])
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--counts", nargs="+", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, sources = Path(name), arguments.sources
        os.environ["CRL_CACHE_DIR"] = str(scratch / "cache")
        if arguments.part == "planted":
            planted(sources[0], scratch)
            return
        if arguments.part == "scale":
            sources = [write_blends(sources[0], n, scratch / str(n)) for n in arguments.counts]
        header = ["", "Inputs", "Joined", "First scan", "With search", "Second scan", "With search"]
        print_table(header, [[Path(source).name, *timed(source, scratch)] for source in sources])


if __name__ == "__main__":
    main()
