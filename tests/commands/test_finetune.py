"""The commands that train on labels: `crl finetune`, and `crl probe --protocol sgd`."""

import csv
import os
import shutil
import signal

import numpy as np
import pytest
import torch

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods.classifier import Classifier
from tests.stopping import outcome
from tests.support import QUICK, briskly, checkpoint_of, same_weights

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}
SHORT = {**FP32, "batch_size": 16, "max_steps": 11, "check_every_n_steps": 4}


@pytest.fixture(scope="module")
@briskly()
def parent(tmp_path_factory):
    """Two steps on digits, whose views have no flips."""
    settings = {"encoder": "tests.support.TinyNet", "encoder_args": {"dropout": 0.1}}
    settings |= {"image_size": 8, "max_steps": 2, "monitor.enabled": False, "split_seed": 3}
    return crl.pretrain(out=tmp_path_factory.mktemp("parent"), **settings, **FP32)


@pytest.fixture(scope="module")
@briskly()
def tuned(parent, tmp_path_factory):
    settings = {"label_fraction": 0.5, "scratch": True, "optimizer.lr": 0.1, "epochs": 20}
    return crl.finetune(parent, out=tmp_path_factory.mktemp("tuned"), **settings, **FP32)


def reported_accuracy(run, predictions):
    data_index = open_index("sklearn:digits")
    held = np.isin(data_index.hashes, run.state.split.hashes[run.state.split.roles == Role.TEST])
    with predictions.open() as file:
        said = np.array([int(row["class"]) for row in csv.DictReader(file)])
    return np.mean(said[held] == data_index.labels[held])


def test_the_scores_are_those_of_the_saved_networks(parent, tuned, tmp_path):
    summary, scratch = tuned.summary, crl.Run(tuned.path / "scratch")
    for name, run in {"finetune": tuned, "scratch": scratch}.items():
        predictions = crl.predict(run, data="sklearn:digits", out=tmp_path / "p.csv")
        assert summary[f"{name}/top1"] == pytest.approx(reported_accuracy(parent, predictions))
    assert min(summary["finetune/top1"], summary["frozen/top1"]) > 0.6
    assert summary["data/labels"] == scratch.summary["data/labels"] == pytest.approx(719, abs=5)
    assert summary["step"] == scratch.summary["step"] == 100
    assert summary["used_labels"] is True
    starts = [run.source().encoders().untrained.state_dict() for run in (tuned, scratch)]
    assert [same_weights(s, parent.encoder().state_dict()) for s in starts] == [True, False]
    configs = [checkpoint_of(run)["config"] for run in (tuned, scratch)]
    assert [config["layer_decay"] for config in configs] == [0.75, 1]
    assert configs[0]["views"] == configs[1]["views"]
    assert (configs[0]["views"]["flip"], configs[0]["views"]["rotation"]) == (0, 20)


@pytest.mark.slow
def test_a_fine_tuned_run_serves_as_a_run(parent, tuned, tmp_path):
    probed = crl.probe(tuned, out=tmp_path / "a", label_curve=False, **FP32).summary
    assert probed["untrained/probe/top1"] == parent.summary["probe/top1"]
    assert probed["used_labels"] is probed["untrained/pretrained"] is True
    assert "bound/L_mu" in crl.diagnose(tuned, out=tmp_path / "b").summary
    state = torch.load(crl.export(tuned, out=tmp_path / "e.pt"))
    assert torch.equal(state["1.weight"], tuned.state.weights["head.weight"])
    longer = crl.pretrain(init_from=tuned, epochs=0, out=tmp_path / "c", **QUICK)
    assert same_weights(longer.encoder().state_dict(), tuned.encoder().state_dict())
    assert longer.summary["used_labels"] is True
    with pytest.raises(crl.UserError, match="holds a different run"):
        crl.probe(parent, out=tuned.path)


def test_its_embeddings_keep_the_split_and_the_mark(tuned, tmp_path):
    path = crl.embed(tuned, data="sklearn:digits", out=tmp_path / "e.npz")
    held = np.isin(
        open_index("sklearn:digits").hashes, tuned.state.split.hashes[~tuned.state.split.trained]
    )
    assert np.array_equal(np.load(path)["split"] == "test", held)
    summary = crl.probe(embeddings=path, out=tmp_path / "a", label_curve=False, **FP32).summary
    assert (summary["used_labels"], summary["data/reported"]) == (True, held.sum())


def test_a_probe_by_sgd_that_fails_says_so(parent, tmp_path):
    settings = SHORT | {"protocol": "sgd", "label_curve": False, "optimizer.lr": 0}
    assert crl.probe(parent, out=tmp_path, **settings).summary["verdict"] == "collapsed"


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({"optimizer.lr": 1e-5}, "behind a linear probe"), ({"optimizer.lr": 0}, "collapsed")],
)
def test_a_bad_rate_is_called_out(parent, tmp_path, settings, verdict):
    assert crl.finetune(parent, out=tmp_path, **SHORT | settings).summary["verdict"] == verdict


def stop_in(monkeypatch, call):
    """SIGTERM comes during that step, counted over all the trainings that follow."""
    original, calls = Classifier.batch_loss, []

    def batch_loss(self, batch):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, batch)

    monkeypatch.setattr(Classifier, "batch_loss", batch_loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "settings", "call"),
    [
        ("finetune", {"label_fraction": 0.05}, 6),
        ("finetune", {"scratch": True}, 6),
        ("finetune", {"unlabeled": "sklearn:digits", "regularization.threshold": 3.0}, 6),
        ("probe", {"protocol": "sgd", "label_curve": False}, 5),
    ],
)
def test_a_stopped_run_ends_as_a_straight_one(
    parent, tmp_path, monkeypatch, command, settings, call
):
    source, function = shutil.copytree(parent.path, tmp_path / "source"), getattr(crl, command)
    straight = function(source, out=tmp_path / "a", **SHORT | settings)
    stop_in(monkeypatch, call)
    with pytest.raises(SystemExit, match="143"):
        function(source, out=tmp_path / "b", **SHORT | settings)
    if "scratch" not in settings:
        with pytest.raises(crl.UserError, match="its max_steps is 11, not 12"):
            function(out=tmp_path / "b", max_steps=12)
        shutil.rmtree(source)
    assert main([command, "--out", str(tmp_path / "b"), "--trainer.accelerator", "cpu"]) == 0
    assert outcome(tmp_path / "b") == outcome(straight)
    if command == "probe":
        assert straight.summary["solved/top1"] == parent.summary["probe/top1"]
        predictions = crl.predict(straight, data="sklearn:digits", out=tmp_path / "p.csv")
        assert straight.summary["probe/top1"] == pytest.approx(
            reported_accuracy(parent, predictions)
        )


def test_another_source_in_the_same_place_is_refused(parent, tuned, tmp_path):
    source = shutil.copytree(parent.path, tmp_path / "source")
    crl.finetune(source, out=tmp_path / "a", **SHORT)
    shutil.copy(tuned.checkpoint_path, source)
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.finetune(source, out=tmp_path / "a", **SHORT)


@pytest.mark.slow
def test_two_processes_train_what_one_does(photos, tmp_path):
    settings = {"encoder": "tests.support.TinyNet", "encoder_args": {"norm": False}, **SHORT}
    settings |= {"data": photos, "image_size": 8, "optimizer.name": "sgd"}
    one, two = (crl.finetune(out=tmp_path / str(n), devices=n, **settings) for n in (1, 2))
    torch.testing.assert_close(two.state.weights, one.state.weights)
    for name in ("finetune/top1", "frozen/top1", "monitor/finetune/top1", "data/reported"):
        assert two.summary[name] == one.summary[name]
