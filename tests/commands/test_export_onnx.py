"""Exports to ONNX: uint8 input, text, int8, and what is measured of the file."""

import json
import logging
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
from onnx import numpy_helper
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.commands import export_data, export_onnx, export_scores
from crl_lightning.commands.export_data import DataPlace
from crl_lightning.data import load_corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.networks import Encoder
from crl_lightning.networks.onnx import int8, quantization
from crl_lightning.networks.onnx.graph import to_onnx
from crl_lightning.networks.onnx.interfaces import interface_of
from tests.support import QUICK, briskly, noise, text_encoder, write_classes

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}
CLASSES = dict.fromkeys(["ant", "bee", "cow"], 20)


def network():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 96, 3), nn.ReLU()
    last = nn.Conv2d(96, 96, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*convolutions, *last)


@pytest.fixture(scope="module")
@briskly()
def probed(tmp_path_factory):
    """A probe with a declared test set, one of whose 15 labels is wrong, and its data."""
    folder = tmp_path_factory.mktemp("probed")
    write_classes(folder / "data/train", CLASSES, size=(20, 24))
    test = write_classes(folder / "data/test", dict.fromkeys(CLASSES, 5), seed=1, size=(20, 24))
    (test / "ant/000.png").rename(test / "bee/ant.png")
    settings = {"data": folder / "data", "image_size": 16, "label_curve": False, **FP32}
    return crl.probe(encoder=network(), out=folder / "run", **settings), folder / "data"


def exported(run, out, **options):
    crl.export(run, out=out, encoder=network(), **options)
    return json.loads(out.with_name(f"{out.name}.json").read_text())


def roles_of(run, data_index, rows):
    split = run.state.split
    return set(split.roles[np.searchsorted(split.hashes, data_index.hashes[rows])])


def test_the_graph_crops_and_resizes_as_the_transform_does(probed):
    _, transform = crl.load(probed[0], network())
    mean, std = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    graph = to_onnx(interface_of(Encoder(nn.Flatten(), 16, mean=mean, std=std), None, True))
    session = onnxruntime.InferenceSession(graph.content)
    for size in [(16, 16), (37, 90), (301, 200), (9, 12), (1, 1), (16, 21)]:
        images = np.random.default_rng(0).integers(0, 256, (3, *size, 3), np.uint8)
        (found,) = session.run(None, {"images": images})
        found = found.reshape(3, 3, 16, 16).transpose(0, 2, 3, 1) * std + mean
        wanted = np.stack([transform(Image.fromarray(each)).permute(1, 2, 0) for each in images])
        levels = 255 * np.abs(found - wanted)
        assert levels.max() < 1.01 and levels.mean() < 0.02, size


@pytest.mark.slow
def test_an_int8_file_is_small_and_its_printed_accuracy_is_its_own(probed, tmp_path, capsys):
    (run, data), path = probed, tmp_path / "a.onnx"
    handlers = list(logging.root.handlers)
    facts = exported(run, path, quantize="int8", preprocess=True)
    assert logging.root.handlers == handlers and logging.root.manager.disable == 0
    session, files = onnxruntime.InferenceSession(path), sorted(data.glob("test/*/*"))
    images = np.stack([Image.open(file) for file in files])
    choices = session.run(["logits"], {"images": images})[0].argmax(axis=1)
    right = np.array(facts["classes"])[choices] == [file.parent.name for file in files]
    assert facts["accuracy"]["export"] == right.mean() == 14 / 15
    assert facts["accuracy"]["run"] == pytest.approx(run.summary["probe/top1"])
    assert facts["bytes"] == path.stat().st_size
    assert facts["bytes"] < 4 * sum(weight.numel() for weight in network().parameters()) / 3
    assert facts["quantization"]["recipe"].startswith("static")
    assert facts["latency"]["milliseconds"] > 0
    assert "93.33% for this file and 93.33% for the run" in capsys.readouterr().out
    # Two products of 255 and 64 fit in 16 bits, which CPUs without VNNI add them in.
    weights = [numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    assert max(abs(w.astype(int)).max() for w in weights if w.dtype == np.int8) <= 64
    for content in (path.read_bytes(), json.dumps(facts).encode()):
        assert not any(part in content for part in (b"/tmp", b".py", bytes(tmp_path.parent)))


@pytest.mark.slow
def test_a_recipe_that_loses_accuracy_is_never_written(probed, tmp_path, monkeypatch):
    def clipping(content, first, calibration, usual=int8._static):
        return usual(content, first, [{"images": 0.01 * calibration[0]["images"]}])

    monkeypatch.setattr(int8, "_static", clipping)
    facts = exported(probed[0], tmp_path / "a.onnx", quantize="int8")
    assert facts["quantization"]["recipe"] == "weights only"
    assert facts["accuracy"]["export"] == 14 / 15
    monkeypatch.setattr(quantization, "_MOST_ERROR", 0)
    with pytest.raises(crl.UserError, match="does not keep its accuracy in int8: even with"):
        exported(probed[0], tmp_path / "b.onnx", quantize="int8")
    assert not list(tmp_path.glob("b*"))


def test_the_expected_loss_counts_only_changed_predictions():
    features = torch.tensor([[1.0], [3.0]])
    wanted = [features, torch.tensor([[0.6, 0.4], [0.1, 0.9]]).log()]
    found = [features + 0.1, torch.tensor([[0.0, 1.0], [0.0, 1.0]])]
    result = quantization.Quantization.measured("any", wanted, found)
    assert result[1:] == pytest.approx((0.1, 0.1)) and not result.is_close


def test_calibration_takes_only_training_images_wherever_they_are(probed, tmp_path):
    run, data = probed
    moved = shutil.copytree(data, tmp_path / "moved")
    shutil.copy(moved / "test/cow/000.png", moved / "train/cow/copy.png")
    examples = DataPlace.of(run.state, moved).read(run.state.split)
    assert roles_of(run, examples.data_index, examples.train) == {Role.TRAIN}
    assert len(examples.train) < 60 and len(examples.test) == 15 and examples.own_test_set
    calibration, _ = export_onnx._training_samples(examples, run.encoder(network()))
    assert sum(map(len, calibration)) == len(examples.train)
    with pytest.raises(crl.UserError, match="needs 8 training examples or more"):
        exported(run, tmp_path / "a.onnx", quantize="int8", data=data / "test")

    (tmp_path / "new").mkdir()
    for index in range(10):
        Image.fromarray(noise(20, 24, 3, seed=index)).save(tmp_path / f"new/{index}.png")
    Image.open(data / "test/cow/000.png").save(tmp_path / "new/test.bmp")
    examples = DataPlace.of(run.state, tmp_path / "new").read(run.state.split)
    names = [examples.data_index.inputs.name(row) for row in examples.train]
    assert len(names) == 10 and not any("test.bmp" in name for name in names)


def test_unlabelled_runs_and_separate_test_sets_are_calibrated_too(probed, tmp_path):
    data, pool = probed[1], tmp_path / "pool.npy"
    np.save(pool, noise(12, 16, 16, 3))
    run = crl.pretrain(data=pool, out=tmp_path / "a", max_steps=1, **FP32)
    place = DataPlace.of(run.state, None)
    assert place.obstacle == "the run has no test set"
    assert len(place.read(run.state.split).train) == 12
    examples = DataPlace.of(run.state, data).read(run.state.split)
    assert len(examples.test) == 15 and not examples.own_test_set

    settings = {"data": data / "train", "test": data / "test", "label_curve": False, **FP32}
    run = crl.probe(encoder=network(), image_size=16, out=tmp_path / "b", **settings)
    for source, training in [(None, 48), (pool, 12), (data / "test", 0)]:
        examples = DataPlace.of(run.state, source).read(run.state.split)
        assert (len(examples.train), len(examples.test)) == (training, 15)


@pytest.mark.slow
def test_a_plain_export_needs_no_data(probed, tmp_path, monkeypatch, capsys):
    (run, data), path = probed, tmp_path / "a.onnx"
    moved = data.rename(tmp_path / "moved")
    try:
        assert exported(run, path)["accuracy"] is None
        assert "not measured: Cannot read the run's data" in capsys.readouterr().out
        with pytest.raises(crl.UserError, match="give its place as --data"):
            exported(run, path, quantize="int8")
    finally:
        moved.rename(data)
    monkeypatch.setattr(export_data, "_MOST_UNASKED", 50)
    assert DataPlace.of(run.state, None).obstacle == "the data is large"
    assert not DataPlace.of(run.state, data).obstacle


@pytest.mark.slow
def test_an_encoder_is_scored_by_knn_on_what_time_allows(probed, tmp_path, monkeypatch):
    run, data = probed
    monkeypatch.setattr(export_scores, "_QUICK_SECONDS", 0)
    accuracy = exported(run, tmp_path / "a.onnx", head=False)["accuracy"]
    assert (accuracy["metric"], accuracy["neighbors"]) == ("knn", 16)

    accuracy = exported(run, tmp_path / "a.onnx", head=False, data=data)["accuracy"]
    encoder, transform = crl.load(run, network())
    examples = DataPlace.of(run.state, None).read(run.state.split)

    def labelled(rows):
        images = torch.stack([transform(examples.data_index.inputs.path(row)) for row in rows])
        return encoder(images).detach().numpy(), examples.data_index.labels[rows]

    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda far: np.exp(-far / 0.07))
    wanted = knn.fit(*labelled(examples.train)).score(*labelled(examples.test))
    assert accuracy["export"] == accuracy["run"] == wanted


def test_flags_that_would_do_nothing_are_refused(probed, articles, tmp_path, capsys):
    for flags in (["--preprocess"], ["--quantize", "int8"], ["--data", "photos"]):
        assert main(["export", str(probed[0].path), *flags, "--out", str(tmp_path / "a.pt")]) == 2
        assert "are for ONNX" in capsys.readouterr().err
    with pytest.raises(crl.UserError, match="--preprocess is for images"):
        interface_of(text_encoder("bag", load_corpus(articles)), None, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"), [("bag", "int8"), ("gru", None), ("transformer", "int8")]
)
def test_text_of_any_length_needs_only_the_files(articles, tmp_path, name, quantize):
    settings = {"encoder_args": {"width": 64, "window": 24}, "label_curve": False, **FP32}
    run = crl.probe(encoder=name, data=articles, out=tmp_path / "run", **settings)
    path = crl.export(run, out=tmp_path / "a.onnx", quantize=quantize)
    facts = json.loads((tmp_path / "a.onnx.json").read_text())
    assert facts["accuracy"]["run"] == pytest.approx(run.summary["probe/top1"])
    assert bool(facts["quantization"]) == bool(quantize)
    file = tmp_path / facts["preprocessing"]["tokenizer_file"]
    tokenizer, session = (
        tokenizers.Tokenizer.from_file(str(file)),
        onnxruntime.InferenceSession(path),
    )
    encoder, transform = crl.load(run)
    texts = ["", "Xak", "Größe 猫 yek.", "Xak yek the of zim. " * 40]
    for batch, side in [
        (texts, "right"),
        (texts, "left"),
        (texts[:1], "right"),
        (texts[3:], "right"),
    ]:
        tokenizer.enable_padding(**tokenizer.padding | {"direction": side})
        rows = tokenizer.encode_batch(batch)
        feed = {
            "input_ids": [r.ids for r in rows],
            "attention_mask": [r.attention_mask for r in rows],
        }
        (found,) = session.run(["features"], {k: np.array(v, np.int64) for k, v in feed.items()})
        wanted = torch.cat([encoder(transform(text)[None]) for text in batch]).detach()
        np.testing.assert_allclose(found, wanted, atol=0.05 if quantize else 1e-5)
