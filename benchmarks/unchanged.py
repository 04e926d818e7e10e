"""Check that a change leaves seeded runs of every command and method equal, bit for bit.

python benchmarks/unchanged.py record FOLDER before.json    (with the earlier code on PYTHONPATH)
python benchmarks/unchanged.py record FOLDER after.json
python benchmarks/unchanged.py compare before.json after.json

Use the same FOLDER both times, since a run stores its paths. Equal weights imply equal batches.
"""

import argparse
import csv
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from sklearn.datasets import load_digits

import crl_lightning as crl
from crl_lightning.errors import require

TIMES = re.compile(r"time/|_per_s|data_wait|saving_s")
QUIET = {"trainer": {"accelerator": "cpu", "progress": False, "log_every_n_steps": 2}}
OFFLINE = QUIET | {"wandb": {"mode": "disabled"}}


def write_data(folder: Path) -> None:
    digits, rng = load_digits(), np.random.default_rng(0)
    for index in np.flatnonzero(digits.target < 3)[:260]:
        part = "photos" if index % 3 == 0 else f"labeled/{digits.target[index]}"
        (folder / part).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((digits.images[index] * 15).astype("uint8")).resize((16, 16))
        image.save(folder / part / f"{index}.png")
    for index in range(90):
        words = [f"{'xyz'[index % 3]}{a}{b}" for a in "aeio" for b in "km"] + ["the", "of"]
        sentences = (" ".join(rng.choice(words, 8)).capitalize() + "." for _ in range(5))
        (folder / f"texts/{index % 3}").mkdir(parents=True, exist_ok=True)
        (folder / f"texts/{index % 3}/{index}.txt").write_text(" ".join(sentences))


def run_everything(folder: Path) -> None:
    photos, labeled, texts, out = (folder / n for n in ("photos", "labeled", "texts", "out"))
    short = OFFLINE | {"max_steps": 4, "batch_size": 16}
    images = short | {"data": photos, "labeled": labeled}
    run = crl.pretrain(out=out / "simclr", **images)
    crl.pretrain(out=out / "two", devices=2, **images)
    crl.pretrain(out=out / "chunks", **images, **{"trainer.chunk_size": 16})
    crl.pretrain("cifar10_cpu", out=out / "recipe", image_size=32, **images)
    crl.pretrain(out=out / "child", init_from=run, **OFFLINE)
    crl.pretrain(out=out / "latent", data=labeled, method="latent_class", **short)
    crl.pretrain(out=out / "autoencoder", method={"name": "autoencoder", "noise": 0.1}, **images)
    crl.pretrain(out=out / "masked", method="masked", encoder_args={"depth": 1}, **images)
    small = {"width": 16, "window": 24, "vocabulary": 320}
    for method in ("quick_thoughts", "latent_class", "masked"):
        crl.pretrain(
            out=out / f"text-{method}", data=texts, method=method, encoder_args=small, **short
        )
    crl.finetune(out / "text-masked", out=out / "text-tuned", **short)
    probe = crl.probe(run, out=out / "probe", **OFFLINE)
    crl.probe(run, out=out / "sgd", protocol="sgd", **short)
    crl.probe(encoder="small_cnn", data=labeled, out=out / "named", **OFFLINE)
    tuned = crl.finetune(run, out=out / "tuned", scratch=True, label_fraction=0.5, **short)
    crl.finetune(run, out=out / "joint", unlabeled=photos, **short)
    crl.finetune(encoder="small_cnn", data=labeled, out=out / "fresh", **short)
    crl.pretrain(out=out / "after-tuning", init_from=tuned, data=photos, **short)
    crl.diagnose(run, out=out / "diagnosis", **QUIET)
    file = crl.embed(run, data=labeled, out=out / "embeddings.npz", **QUIET)
    crl.probe(embeddings=file, out=out / "of-file", **OFFLINE)
    crl.diagnose(embeddings=file, out=out / "diagnosis-of-file")
    crl.predict(probe, data=photos, out=out / "predictions.csv", **QUIET)
    crl.export(tuned, out=out / "tuned.safetensors")


def digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:16]


def flattened(value: object, name: str) -> dict[str, object]:
    """Return every number under its path, with a hash for each array."""
    if isinstance(value, dict):
        parts = (flattened(item, f"{name}|{key}") for key, item in value.items())
        return {key: item for part in parts for key, item in part.items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {name: digest(np.asarray(value).tobytes())}
    is_wording = isinstance(value, str) and " " in value
    return {} if value is None or value == [] or is_wording or TIMES.search(name) else {name: value}


def contents(path: Path) -> object:
    match path.name, path.suffix:
        case "last.ckpt", _:
            stored = torch.load(path, weights_only=True)
            kept = "state_dict", "split", "classifier", "encoder", "config"
            of_data = stored["fingerprint"].partition("/")[0]  # a parent's random id follows
            return {key: stored.get(key) for key in kept} | {"fingerprint": of_data}
        case "summary.json" | "config.yaml", _:
            return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        case "metrics.csv", _:
            with path.open() as file:
                rows = enumerate(csv.DictReader(file))
                return {n: {k: v for k, v in row.items() if v} for n, row in rows}
        case _, ".npz":
            return dict(np.load(path))
        case _, ".csv" | ".safetensors":
            return digest(path.read_bytes())
    return None


def record(folder: Path, file: Path) -> None:
    folder, mark = folder.absolute(), ".recorded"
    require(not folder.exists() or (folder / mark).exists(), f"{folder} holds other files.")
    shutil.rmtree(folder, ignore_errors=True)
    write_data(folder)
    (folder / mark).touch()
    run_everything(folder)
    paths = sorted((folder / "out").rglob("*"))
    found = {str(path.relative_to(folder / "out")): contents(path) for path in paths}
    file.write_text(json.dumps(flattened(found, ""), indent=0))


def compare(first: Path, second: Path) -> None:
    before, after = (json.loads(path.read_bytes()) for path in (first, second))
    changed = [name for name in before | after if repr(before.get(name)) != repr(after.get(name))]
    for name in changed[:40]:
        print(f"{name}: {before.get(name)} -> {after.get(name)}")
    print(f"{len(changed):,} of {len(before):,} values differ.")
    sys.exit(bool(changed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("paths", type=Path, nargs=2)
    arguments = parser.parse_args()
    (record if arguments.action == "record" else compare)(*arguments.paths)
