"""What every method must do, alone and as a regulariser: resume exactly, and scale out."""

import os
import signal

import pytest
import pytorch_lightning as pl
import torch

from crl_lightning import callbacks
from crl_lightning.data import RegularizedDataModule, load_corpus
from crl_lightning.evaluation.teachers import EncoderTeacher
from crl_lightning.methods import METHODS, RegularizationConfig, Regularized
from crl_lightning.methods.student import Student
from crl_lightning.optim import OptimizerConfig
from tests.stopping import TIMED
from tests.support import (
    Recorder,
    briskly,
    on_ranks,
    plain_trainer,
    same_weights,
    text_encoder,
    tiny_encoder,
    tiny_vit,
)

OPTIONS = {
    "simclr": {},
    "byol": {"momentum": 0.9, "hidden_dim": 16, "output_dim": 8},
    "latent_class": {},
    "autoencoder": {"code_dim": 16, "noise": 0.1, "sparsity": 0.1, "ordered": True},
    "masked": {},
    "quick_thoughts": {"span": 3},
    "distill": {},
}
TEXT_ENCODERS = {"latent_class": "gru", "masked": "transformer", "quick_thoughts": "bag"}
TEXT_ENCODERS["distill"] = "bag"
KINDS = [(name, "images") for name, method in METHODS.items() if method.takes_images]
KINDS += [(name, "text") for name, method in METHODS.items() if method.text_defaults]
CASES = [(*kind, joint) for kind in KINDS for joint in (False, True)]


@pytest.fixture(scope="module")
def sources(photos, articles):
    return {"images": photos, "text": articles}


def build(sources, name, kind, joint, optimizer, **encoder):
    corpus = load_corpus(sources[kind], use_groups=METHODS[name].datamodule_class.uses_groups)
    if kind == "text":
        network = text_encoder(TEXT_ENCODERS[name], corpus)
    else:
        network = tiny_vit() if name == "masked" else tiny_encoder(**encoder)
    method = METHODS[name].build(network, optimizer, **OPTIONS[name])
    if isinstance(method, Student):
        teacher = text_encoder("gru", corpus) if kind == "text" else tiny_vit()
        method.learn_from(EncoderTeacher(teacher))
    if not joint:
        return method, method.datamodule(corpus, batch_size=12)
    sizes = {"form": network.form, "batch_size": 20, "unlabeled_batch_size": 12}
    return (
        Regularized(method, 3, optimizer, RegularizationConfig(threshold=0.5)),
        RegularizedDataModule(corpus, method.datamodule, **sizes),
    )


def train_all(sources):
    found, optimizer = {}, OptimizerConfig("sgd", lr=0.05, lr_scaling="none")
    for name, kind, joint in CASES:
        module, data = build(sources, name, kind, joint, optimizer)
        start, logger = {k: v.clone() for k, v in module.encoder.state_dict().items()}, Recorder()
        watching = [callbacks.TrainingLog(1)]
        if joint or name in ("autoencoder", "masked"):
            watching += [callbacks.ClassifierMonitor() if joint else callbacks.Monitor()]
        trainer = plain_trainer(max_steps=4, logger=logger, callbacks=watching, log_every_n_steps=0)
        with briskly():
            trainer.fit(module, data)
        assert not same_weights(start, module.encoder.state_dict())
        found[name, kind, joint] = module.state_dict(), logger.rows
    return found


@pytest.fixture(scope="module")
def trained(sources):
    return train_all(sources), on_ranks(lambda: train_all(sources), 2)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "joint"), CASES)
def test_two_processes_train_and_log_what_one_does(trained, name, kind, joint):
    (expected_weights, expected_rows), (weights, rows) = (
        each[name, kind, joint] for each in trained
    )
    torch.testing.assert_close(weights, expected_weights, rtol=1e-4, atol=1e-5)
    for row, expected in zip(rows, expected_rows, strict=True):
        for metric in (m for m in row if not m.startswith(TIMED) and "bound" not in m):
            assert row[metric] == pytest.approx(expected[metric], rel=1e-3, abs=2e-3), metric


class StopIn(pl.Callback):
    def __init__(self, *steps):
        self.steps = steps

    def on_before_backward(self, trainer, *_):
        if trainer.global_step + 1 in self.steps:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "joint"), CASES)
def test_a_stopped_training_ends_as_a_straight_one(sources, tmp_path, name, kind, joint):
    def fit(path, *stops):
        module, data = build(sources, name, kind, joint, OptimizerConfig(), dropout=0.2)
        last = callbacks.LastCheckpoint(path)
        steady = [callbacks.SeedEachStep(), StopIn(*stops), last, callbacks.SaveOnSignal(last)]
        trainer = plain_trainer(max_steps=28, callbacks=steady)
        trainer.fit(module, data, ckpt_path=path if path.exists() else None)
        return module.state_dict()

    for step in (7, 25):  # the second is a step at which a regulariser measures its gap
        with pytest.raises(SystemExit, match="143"):
            fit(tmp_path / "b", step)
    assert same_weights(fit(tmp_path / "b"), fit(tmp_path / "a"))
