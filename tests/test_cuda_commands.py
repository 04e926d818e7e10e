"""Every command and method on one GPU and on two, in bf16 and in fp16."""

import csv
import math
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import crl_lightning as crl
from crl_lightning.callbacks import gradient_cache
from crl_lightning.engine.trainer import make_trainer
from tests.gpus import host_waits, needs_gpus
from tests.support import briskly, on_ranks

pytestmark = needs_gpus(1)
VIT = {"patch_size": 2, "embed_dim": 16, "depth": 1, "num_heads": 2}
IMAGES = {"encoder": "small_cnn", "image_size": 8, "batch_size": 16}
TEXT = {"encoder_args": {"width": 16, "window": 24, "vocabulary": 320}, "batch_size": 8}
CHUNKS = {"trainer.chunk_size": 8}
PRETRAININGS = {
    "simclr": IMAGES,
    "simclr in chunks": IMAGES | CHUNKS | {"optimizer.name": "lars"},
    "simclr in chunks on the host": IMAGES | CHUNKS | {"optimizer.name": "muon"},
    "byol in chunks on the host": IMAGES | CHUNKS | {"method.hidden_dim": 16},
    "latent_class": IMAGES | {"optimizer": {"name": "sgd", "clip_norm": 1.0}},
    "autoencoder": IMAGES | {"method.noise": 0.1, "method.ordered": True},
    "masked in chunks on the host": IMAGES
    | {"encoder": "timm:test_vit", "encoder_args": VIT, "trainer.chunk_size": 4},
    "quick_thoughts on text": TEXT,
    "latent_class on text by a GRU": TEXT | {"encoder": "gru", "trainer.chunk_size": 4},
    "latent_class on text by a transformer": TEXT | {"encoder": "transformer"},
    "masked on text": TEXT,
}
JOINT = {"regularization": {"threshold": 1.0, "batch_size": 8}, "batch_size": 16}
TRAININGS = [*PRETRAININGS, "finetune", "regularised", "regularised on text", "probe by SGD"]


class Waits(pl.Callback):
    """Notes the waits from the end of step 3 to that of step 5. No row is logged in between."""

    def __init__(self):
        self.stack, self.places = ExitStack(), None

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            self.places = self.stack.enter_context(host_waits())
        elif trainer.global_step == 5:
            self.stack.close()


def run_everything(photos, articles, folder, precision, devices):
    found = {}
    shared = {"devices": devices, "trainer.precision": precision, "trainer.progress": False}
    logged = shared | {"wandb.mode": "disabled"}

    def train(name, command, *run, **settings):
        def trainer(hardware, callbacks, *args, **options):
            return make_trainer(hardware, [*callbacks, waits], *args, **options)

        waits, share = Waits(), 0 if "on the host" in name else gradient_cache._VIEWS_SHARE
        with (
            mock.patch("crl_lightning.engine.training.make_trainer", trainer),
            mock.patch.object(gradient_cache, "_VIEWS_SHARE", share),
        ):
            run = command(*run, out=folder / name, max_steps=6, **settings, **logged)
        found[name] = waits.places, run.summary
        return run

    with briskly():
        for name, settings in PRETRAININGS.items():
            data = articles if "text" in name else photos
            train(name, crl.pretrain, data=data, method=name.split()[0], **settings)
        first, text = folder / "simclr", folder / "masked on text"
        train("finetune", crl.finetune, first, batch_size=16)
        train("regularised", crl.finetune, first, unlabeled=photos, **JOINT)
        train("regularised on text", crl.finetune, text, unlabeled=articles, **JOINT)
        train("probe by SGD", crl.probe, first, protocol="sgd", batch_size=16, label_curve=False)
        found["probe"] = crl.probe(first, out=folder / "probe", label_curve=False, **logged).summary
        found["diagnose"] = crl.diagnose(first, out=folder / "diagnosis", **shared).summary
    crl.embed(first, data=photos, out=folder / "e.npz", **shared)
    crl.embed(text, data=articles, out=folder / "text.npz", **shared)
    crl.predict(folder / "probe", data=photos, out=folder / "p.csv", **shared)
    return found


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=needs_gpus(2))])
def jobs(request, photos, articles, tmp_path_factory):
    """By precision: the folder, and what each rank found. One launch serves both precisions."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("bf16-mixed", "16-mixed")}
    devices = request.param

    def both():
        return {n: run_everything(photos, articles, f, n, devices) for n, f in folders.items()}

    ranks = on_ranks(both, devices, "cuda") if devices > 1 else [both()]
    return {name: (folder, [each[name] for each in ranks]) for name, folder in folders.items()}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
class TestInEachPrecision:
    @pytest.mark.parametrize("name", TRAININGS)
    def test_the_host_never_waits_in_an_ordinary_step(self, jobs, precision, name):
        folder, ranks = jobs[precision]
        for places, summary in (found[name] for found in ranks):
            assert places == []
            assert summary["step"] == 6
            assert math.isfinite(summary["train/loss"])
        saved = torch.load(folder / name / "last.ckpt", weights_only=True)
        moments = [
            t for each in saved["optimizer_states"][0]["state"].values() for t in each.values()
        ]
        assert moments
        assert all(tensor.is_cpu for tensor in [*saved["state_dict"].values(), *moments])

    def test_the_other_commands_agree_with_the_run(self, jobs, precision, photos, tmp_path):
        folder, (found, *_) = jobs[precision]
        trained = found["simclr"][1]
        assert (
            found["probe"]["probe/top1"]
            == found["diagnose"]["probe/top1"]
            == trained["probe/top1"]
            > 0.8
        )
        assert found["diagnose"]["bound/L_mu"] == pytest.approx(trained["bound/L_mu"], abs=1e-3)
        on_cpu = crl.embed(
            folder / "simclr", data=photos, out=tmp_path / "e.npz", trainer={"accelerator": "cpu"}
        )
        embedded, expected = (np.load(path)["embeddings"] for path in (folder / "e.npz", on_cpu))
        assert np.linalg.norm(embedded - expected) < 0.02 * np.linalg.norm(expected)
        assert np.load(folder / "text.npz")["embeddings"].shape == (90, 16)
        with (folder / "p.csv").open() as file:
            assert sum(f"/{row['class']}/" in row["path"] for row in csv.DictReader(file)) > 72
        assert crl.export(folder / "finetune", out=tmp_path / "tuned.safetensors").exists()
