"""Small data sets, real processes and readers that the tests share."""

import base64
import csv
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

from crl_lightning.config.hardware import Hardware
from crl_lightning.engine.launch import launch
from crl_lightning.evaluation import bounds, evaluator, suite
from crl_lightning.networks import Encoder, build_encoder
from crl_lightning.reporting import charts

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
COLORS = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60), (60, 200, 200), (9, 9, 9)]
HOSTILE = ['<img src=x onerror="document.title=1">', "=1+1 {{ 7*7 }} $a_$", "größe & 猫"]
EMPTY_CHART = base64.b64encode(
    b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
).decode()
QUICK = {"wandb": {"mode": "disabled"}, "trainer": {"accelerator": "cpu", "progress": False}}


@contextmanager
def briskly():
    """For runs that test neither bounds nor charts, which are most of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRISKLY", "1")  # for forked ranks
        patch.setitem(bounds.bound_scores.__kwdefaults__, "tuples", 100)
        patch.setattr(evaluator, "_MOST_TUPLES", 100)
        patch.setattr(charts, "curves_chart", lambda *_: None)
        patch.setattr(charts, "_svg", lambda _: EMPTY_CHART)
        patch.setattr(suite, "FEW_SHOT_DRAWS", 10)
        patch.setattr(charts, "_FEWEST_FOR_TSNE", float("inf"))
        yield


def write_image(path, seed, color=(128, 128, 128), size=(16, 16)):
    pixels = np.random.default_rng(seed).normal(color, 50, (*size, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def write_classes(root, counts, seed=0, size=(16, 16)):
    """A folder for each name in `counts`, of distinct noisy images in a colour of its own."""
    for label, (name, count) in enumerate(counts.items()):
        for index in range(count):
            color = COLORS[label % len(COLORS)]
            write_image(root / name / f"{index:03}.png", [seed, label, index], color, size)
    return root


def write_topics(root, counts, seed=0):
    """A folder for each name in `counts`, of documents that favour eight words of its own."""
    for label, (name, count) in enumerate(counts.items()):
        words = [f"{'xyzw'[label]}{a}{b}" for a in "aeio" for b in "km"] + ["the", "of", "and"]
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            rng = np.random.default_rng([seed, label, index])
            sizes = rng.integers(3, 12, rng.integers(2, 8))
            text = " ".join(" ".join(rng.choice(words, size)).capitalize() + "." for size in sizes)
            (root / name / f"{index:03}.txt").write_text(text, "utf-8")
    return root


def text_encoder(name, corpus, **args):
    torch.manual_seed(0)
    args = {"width": 16, "window": 24, "vocabulary": 320} | args
    return build_encoder(name, args=args, texts=corpus.training_texts)


def write_tar(path, members, mode="w"):
    """A tar file of `members`: names and their bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def encoded(pixels, form="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file, form, **options
    )
    return file.getvalue()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def all_pixels(data_index):
    return np.stack([data_index.images.open(row) for row in range(len(data_index))])


def label_names(data_index):
    return [[*data_index.classes, None][label] for label in data_index.labels]


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_metrics(folder):
    with (Path(folder) / "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def wandb_folders(folder):
    return sorted((Path(folder) / "wandb").glob("offline-run-*"))


def wandb_records(run_folder, kind):
    """An offline run's records of one kind, through W&B's own reader."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(run_folder)]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    records = [json.loads(line) for line in lines.splitlines()]
    return [record[kind] for record in records if record["type"] == kind]


def read_wandb(run_folder):
    return [record["item"] for record in wandb_records(run_folder, "history")]


class TinyNet(nn.Module):
    """A user's module. It calls `.view`, which a channels-last input would break."""

    def __init__(self, width=8, norm=True, dropout=0.0, activation="relu"):
        super().__init__()
        self.convolution = nn.Conv2d(3, width, 4, 4)
        self.norm = nn.BatchNorm2d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.activation = activation

    def forward(self, images):
        maps = getattr(torch, self.activation)(self.norm(self.convolution(images)))
        return self.dropout(maps.view(len(maps), -1))


def tiny_encoder(seed=0, **options):
    torch.manual_seed(seed)
    return Encoder(TinyNet(**options), 8)


def tiny_vit(**args):
    """Sixteen patches of 2 x 2 pixels."""
    torch.manual_seed(0)
    shape = {"patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return build_encoder("timm:test_vit", 8, args=shape | args)


def plain_trainer(**options):
    """A Trainer as a user would make it, on as many CPU processes as are running."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    defaults = {
        "accelerator": "cpu",
        "devices": ranks,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**defaults | options)


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        self.hyperparams = params

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


def on_ranks(function, ranks, accelerator="cpu"):
    """What `function()` returns in each of `ranks` real processes that share a process group."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    with tempfile.TemporaryDirectory() as folder:
        launch(partial(_rank, function, folder), Hardware(accelerator, ranks, 1, "32-true"))
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(ranks)]


def _rank(function, folder):
    torch.save(function(), f"{folder}/{dist.get_rank()}")


def crl(*arguments, **options):
    """Run the command in a process of its own."""
    command = [sys.executable, str(ROOT / "train.py"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def checkpoint_of(run):
    return torch.load(run.checkpoint_path, weights_only=True)
