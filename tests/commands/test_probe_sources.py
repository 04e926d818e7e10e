"""`crl probe` on encoders and files that no run of ours made."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn import linear_model, metrics, pipeline, preprocessing
from sklearn.datasets import load_digits

import crl_lightning as crl
from crl_lightning.data.decoding import on_disk
from crl_lightning.networks import build_encoder
from tests.support import HOSTILE, QUICK, TinyNet, same_weights, write_classes

pytestmark = pytest.mark.usefixtures("brisk")
TINY = {**QUICK, "encoder": "tests.support.TinyNet", "image_size": 8}


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_file_gets_scikit_learns_scores_and_tables(tmp_path, monkeypatch, streamed):
    x, y = load_digits(return_X_y=True)
    test, classes = np.arange(len(y)) >= 1200, np.array([*HOSTILE, *"abcdefg"])
    arrays = {
        "embeddings": x.astype("f2"),
        "labels": classes[y],
        "split": np.where(test, "test", "train"),
    }
    np.savez(tmp_path / "e.npz", **arrays)
    monkeypatch.setattr(on_disk, "MEMORY_SHARE", 1e-6 if streamed else 1)
    run = crl.probe(embeddings=tmp_path / "e.npz", out=tmp_path / "a", folds=3, **QUICK)
    summary, truth = run.summary, classes[y[test]]
    model = linear_model.LogisticRegression(
        C=1 / (summary["probe/penalty"] * 1200), tol=1e-8, max_iter=999
    )
    reference = pipeline.make_pipeline(preprocessing.StandardScaler(), model)
    said = reference.fit(x[~test], classes[y[~test]]).predict(x[test])
    assert summary["probe/top1"] == pytest.approx(np.mean(said == truth))
    assert summary["probe/balanced"] == pytest.approx(metrics.balanced_accuracy_score(truth, said))
    assert summary["labels/1"] < summary["labels/20"] < summary["probe/top1_high"]
    assert not [name for name in summary if name.startswith("untrained")]
    assert "--certificate.unseen" in summary["certificate/withheld"]

    rows, names = table(run.path / "per_class.csv"), sorted(classes)
    assert [row["class"] for row in rows] == [f"'{n}" if n[0] == "=" else n for n in names]
    precision, recall, _, sizes = metrics.precision_recall_fscore_support(truth, said)
    for column, expected in {"precision": precision, "accuracy": recall, "images": sizes}.items():
        assert [float(row[column]) for row in rows] == pytest.approx(expected, rel=1e-5)
    matrix = np.zeros((10, 10), int)
    for row in table(run.path / "confusion.csv"):
        own, chosen = (names.index(row[name].removeprefix("'")) for name in ("class", "predicted"))
        matrix[own, chosen] = int(row["images"])
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(truth, said))
    with pytest.raises(crl.UserError, match=r"no last\.ckpt with an encoder"):
        crl.export(run, out=tmp_path / "e.pt")


def test_a_file_of_weights_becomes_a_run_that_every_command_takes(photos, tmp_path, capsys):
    state = TinyNet().state_dict()
    torch.save({"model": state | {"fc.weight": torch.ones(1)}}, tmp_path / "w.pt")
    run = crl.probe(data=photos, weights=tmp_path / "w.pt", out=tmp_path / "a", **TINY)
    assert "1 tensor(s), of model.fc" in capsys.readouterr().out
    assert same_weights(run.encoder().backbone.state_dict(), state)
    assert run.summary["verdict"].startswith("no collapse seen")
    assert "file of weights" in run.summary["certificate/withheld"]
    assert "untrained/probe/top1" not in run.summary
    (tmp_path / "w.pt").rename(tmp_path / "moved.pt")

    assert crl.probe(run, out=tmp_path / "b", **QUICK).summary == run.summary
    diagnosis = crl.diagnose(run, out=tmp_path / "c", certificate={"unseen": True}).summary
    assert diagnosis["bound/L_mu"] < diagnosis["bound/ell0"]
    assert diagnosis["certificate/top1_error_observed"] == 0
    said = table(crl.predict(run, data=photos, out=tmp_path / "p.csv"))
    assert all(f"/{row['class']}/" in row["path"] for row in said)
    longer = crl.pretrain(init_from=run, data=photos, epochs=0, out=tmp_path / "d", **QUICK)
    assert same_weights(longer.encoder().backbone.state_dict(), state)
    np.testing.assert_array_equal(longer.state.split.roles, run.state.split.roles)

    torch.save(TinyNet().state_dict(), tmp_path / "w.pt")
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.probe(config=run.path / "config.yaml")


OWN = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.6, 0.8]}
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
TIMMS = {"architecture": "test_vit", "pretrained_cfg": OWN}


@pytest.fixture
def vit(photos, tmp_path):
    """The settings for a file of a ViT's weights, whose architecture normalises by halves."""
    args = {"patch_size": 4, "embed_dim": 16, "depth": 1}
    torch.save(
        build_encoder("timm:test_vit", 8, args=args).backbone.state_dict(), tmp_path / "w.pt"
    )
    shape = {"encoder": "timm:test_vit", "image_size": 8, "encoder_args": args}
    return {"data": photos, "weights": tmp_path / "w.pt", "out": tmp_path / "a", **shape, **QUICK}


def normalization(run):
    return {name: run.encoder().preprocessing()[name] for name in OWN}


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("config.json", TIMMS, {}, OWN),
        ("config.json", TIMMS | {"architecture": "resnet18"}, {}, HALVES),
        ("w.pt.json", {"preprocessing": OWN}, {}, OWN),
        ("preprocessor_config.json", {f"image_{k}": v for k, v in OWN.items()}, {}, OWN),
        ("config.json", TIMMS, {"mean": [0], "std": [1]}, {"mean": [0.0] * 3, "std": [1.0] * 3}),
    ],
)
def test_weights_are_normalised_as_declared(vit, tmp_path, capsys, name, content, flags, expected):
    (tmp_path / name).write_text(json.dumps(content))
    assert normalization(crl.probe(label_curve=False, **vit, **flags)) == expected
    assert f"mean {expected['mean']} and std {expected['std']}" in capsys.readouterr().out


def test_a_fine_tuning_resumes_with_the_normalisation_that_it_began_with(vit, tmp_path):
    run = crl.finetune(max_steps=1, **vit)
    (run.path / "summary.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(TIMMS))
    assert normalization(crl.finetune(max_steps=1, **vit)) == HALVES


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Cannot read the normalisation from"),
        ({"mean": [0.5]}, "Give both --mean and --std"),
        ({"mean": [0.5], "std": [0]}, r"The std that you gave is \[0"),
        ({"mean": [124, 116, 104], "std": [58, 57, 57]}, "for pixels from 0 to 1"),
        ({"mean": [0.5, 0.5], "std": [1]}, "1 or 3 numbers"),
        ({"encoder": None, "run": "other", **OWN}, "go with --encoder"),
    ],
)
def test_a_normalisation_that_cannot_be_used_is_refused(vit, tmp_path, flags, message):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(crl.UserError, match=message):
        crl.probe(**vit | flags)


def test_a_module_is_probed_with_its_own_weights(photos, tmp_path):
    module = TinyNet(width=5)
    run = crl.probe(data=photos, encoder=module, image_size=8, out=tmp_path, **QUICK)
    assert same_weights(run.encoder(TinyNet(width=5)).backbone.state_dict(), module.state_dict())
    assert module.training


@pytest.mark.slow
def test_published_weights_tell_flowers_apart(published, real_data, tmp_path):
    name = f"timm:{published('resnet18.a1_in1k')}"
    run = crl.probe(encoder=name, data=real_data("flowers"), image_size=96, out=tmp_path, **QUICK)
    assert run.summary["probe/top1_low"] > 0.55


def test_mistakes_name_their_cause_and_write_nothing(photos, tmp_path):
    odd = write_classes(tmp_path / "odd" / "train", {"a": 4, "b": 4}).parent
    write_classes(odd / "test", {"a": 2, "stranger": 2}, seed=1)
    rows = np.random.default_rng(0).normal(size=(6, 3))
    np.savez(
        tmp_path / "odd.npz",
        embeddings=rows,
        labels=[*"aabbac"],
        split=["train"] * 4 + ["test"] * 2,
    )
    np.savez(tmp_path / "bare.npz", embeddings=rows)
    torch.save(TinyNet(width=4).state_dict(), tmp_path / "w.pt")
    weights = {"data": photos, "weights": tmp_path / "w.pt"}
    both = [
        ({**TINY, "data": odd}, "class 'stranger' is held out"),
        (TINY | weights, "does not fit the encoder"),
        ({"encoder": "resnet18", **weights}, "Give --image_size"),
        ({"encoder": "timm:resnet18.a1_in1k", **weights}, "brings its own weights"),
        ({"encoder": "resnet19", "data": photos}, "Unknown encoder"),
        ({"data": photos}, "Give either"),
        ({"run": tmp_path, "encoder": "resnet18"}, "Give either"),
        (TINY, "Give --data"),
    ]
    cases = [(command, *case) for command in (crl.probe, crl.finetune) for case in both]
    cases += [
        (crl.probe, {"embeddings": tmp_path / "odd.npz"}, "class 'c' is held out"),
        (crl.probe, {"embeddings": tmp_path / "bare.npz"}, "has no labels"),
        (crl.probe, {"run": tmp_path / "odd.npz"}, "as --embeddings"),
        (crl.probe, {"embeddings": "e.npz", "protocol": "sgd"}, "does not go with"),
        (crl.probe, {"run": tmp_path, "image_size": 8}, "goes with --encoder"),
        (crl.probe, {**TINY, "epochs": 3}, "goes with --protocol sgd"),
        (crl.probe, {**TINY, "folds": 3, "penalty": 1}, "one or neither"),
        (crl.finetune, {**TINY, "label_fraction": 10}, "up to 1"),
        (crl.finetune, {**TINY, "data": photos, "layer_decay": 0}, "layer_decay is 0"),
    ]
    for command, settings, message in cases:
        with pytest.raises(crl.UserError, match=message):
            command(out=tmp_path / "out", **QUICK | settings)
        assert not (tmp_path / "out").exists()
