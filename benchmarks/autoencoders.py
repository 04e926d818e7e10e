"""The linear autoencoder beside scikit-learn's PCA, and the sparse one's active units.

python benchmarks/autoencoders.py pca SOURCE [SOURCE ...]
python benchmarks/autoencoders.py sparse SOURCE
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import crl, print_table, summary
from sklearn.decomposition import PCA

from crl_lightning import Run
from crl_lightning.data import load_corpus
from crl_lightning.data.decoding.store import Squares
from crl_lightning.networks import to_float

PENALTIES = (0.003, 0.03, 0.1, 0.3)


@torch.no_grad()
def beside_pca(source: str, out: Path) -> list[str]:
    """Both are fitted to the run's training images, and scored on all of those."""
    seconds = crl("--config", "linear_autoencoder", "--data", source, "--out", out).seconds
    run = Run(out)
    method, config = run.source().restore_method(run.encoder())
    corpus = load_corpus(source, inherited=run.state.split)
    squares = Squares(corpus.data.images, config.image_size).load(corpus.pretrain_rows)
    images = to_float(torch.from_numpy(squares))
    ours = float((method.decode(method.code(method.encoder(images))) - images).square().mean())
    pixels = images.flatten(1).numpy()
    pca = PCA(method.encoder.width, iterated_power=10, random_state=0).fit(pixels)
    least = np.square(pca.inverse_transform(pca.transform(pixels)) - pixels).mean(dtype=float)
    name = f"{Path(source).name}: {len(pixels):,} at {config.image_size} px"
    return [name, f"{ours:.6f}", f"{least:.6f}", f"{ours / least - 1:+.2%}", f"{seconds:.0f} s"]


def sparse(source: str, out: Path, penalty: float) -> list[str]:
    flags = ["--method", "autoencoder", "--method.sparsity", penalty, "--max_steps", 300]
    crl(*flags, "--data", source, "--out", out, "--batch_size", 64, "--monitor.enabled", "false")
    found = summary(out)
    return [str(penalty), *(f"{found[f'health/{name}']:.1%}" for name in ("active", "explained"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pca", "sparse"])
    parser.add_argument("sources", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        if arguments.part == "pca":
            rows = [beside_pca(s, Path(out, str(n))) for n, s in enumerate(arguments.sources)]
            print_table(["", "crl's error", "PCA's", "excess", "whole command"], rows)
        else:
            rows = [sparse(arguments.sources[0], Path(out, str(p)), p) for p in PENALTIES]
            print_table(["sparsity", "active", "explained"], rows)


if __name__ == "__main__":
    main()
