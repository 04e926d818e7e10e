"""BYOL's teacher on GPUs, real or emulated."""

import math

import pytest
import torch

from crl_lightning import callbacks
from crl_lightning.callbacks import gradient_cache
from crl_lightning.callbacks.compiling import Compile
from crl_lightning.data import RegularizedDataModule, load_corpus
from crl_lightning.methods import BYOL, Regularized
from tests.gpus import needs_gpus, waits_between
from tests.support import Recorder, plain_trainer, tiny_encoder

pytestmark = needs_gpus(1)


class Logging(BYOL):
    def compute_loss(self, views):
        self.log("own", loss := super().compute_loss(views))
        return loss


@pytest.mark.parametrize("way", ["compiled", "logging", "regularising in chunks on the host"])
def test_the_teacher_follows_and_the_host_never_waits(photos, monkeypatch, way):
    module = method = (Logging if way == "logging" else BYOL)(tiny_encoder(), hidden_dim=16)
    corpus, start = load_corpus(photos), method.teacher.head[0].weight.clone()
    data, chosen = method.datamodule(corpus, batch_size=12), [callbacks.TrainingLog()]
    if way == "compiled":
        chosen += [Compile(networks=True)]
    elif way != "logging":
        monkeypatch.setattr(gradient_cache, "_VIEWS_SHARE", 0)
        sizes = {"image_size": 8, "batch_size": 12, "unlabeled_batch_size": 12}
        module, chosen = Regularized(method, 3), [*chosen, callbacks.GradientCache(8)]
        data = RegularizedDataModule(corpus, method.datamodule, **sizes)
    watcher, waits = waits_between(2, 4)
    chosen += [watcher]
    options = {"accelerator": "cuda", "precision": "bf16-mixed", "log_every_n_steps": 1}
    trainer = plain_trainer(max_steps=5, callbacks=chosen, logger=Recorder(), **options)
    trainer.fit(module, data)
    assert waits == [[]]
    assert math.isfinite(trainer.logger.rows[-1]["own" if way == "logging" else "train/loss"])
    assert not torch.equal(method.teacher.head[0].weight, start)
