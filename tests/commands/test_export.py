import csv
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.commands import export_weights
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.record import Role
from crl_lightning.imports import call_code
from crl_lightning.networks import backbones, build_encoder
from crl_lightning.networks.spec import EncoderSpec
from tests.support import QUICK, TinyNet, briskly, checkpoint_of, noise, write_classes, write_csv

NAMES = ["-1", "=1+1", 'größe, "猫"']
STRANGER = """
import json, sys
from pathlib import Path
import numpy as np, safetensors.torch, torch
from PIL import Image, ImageOps

sys.modules["crl_lightning"] = None  # importing it now fails
for path in map(Path, sys.argv[1:]):
    facts = json.loads(Path(f"{path}.json").read_text())
    exec("\\n".join(facts["constructor"]), names := {})
    load = safetensors.torch.load_file if facts["format"] == "safetensors" else torch.load
    names["model"].load_state_dict(load(path), strict=True)
    steps = facts["preprocessing"]
    image = ImageOps.fit(Image.open("image.png"), [steps["size"]] * 2, Image.BILINEAR)
    pixels = (np.asarray(image) / 255 - steps["mean"]) / steps["std"]
    output = names["model"].eval()(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    np.save(f"{path}.npy", output.detach())
"""


@pytest.fixture(scope="module")
@briskly()
def probed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    data = write_classes(folder / "data", dict.fromkeys(NAMES, 15), size=(40, 50))
    options = {**QUICK, "trainer.precision": "32-true"}
    run = crl.pretrain(data=data, out=folder / "a", image_size=16, max_steps=3, **options)
    return crl.probe(run, out=folder / "b", **options), run, data


def with_encoder(probed, path, name, size, stem=None, args=None):
    """The probe's checkpoint with another network, whose weights and statistics are not fresh."""
    torch.manual_seed(0)
    encoder = build_encoder(name, size, stem, args)
    spec = EncoderSpec.of(encoder, name, stem, args or {})
    encoder(torch.rand(4, 3, size, size))
    head, state = nn.Linear(encoder.width, 3).state_dict(), encoder.state_dict(prefix="encoder.")
    entries = {"encoder": vars(spec), "state_dict": state, "classifier": head}
    torch.save(checkpoint_of(probed[0]) | entries, path)
    return crl.Run(path)


@pytest.mark.slow
def test_weights_load_strictly_where_this_package_is_absent(probed, tmp_path):
    runs = {"small": probed[0]}
    for key, arguments in {
        "stem": ("resnet18", 16, "small"),
        "squeeze": ("squeezenet1_1", 32),  # whose last layer is not the last thing that it does
        "vit": ("timm:test_vit", 32, None, {"patch_size": 8}),
    }.items():
        runs[key] = with_encoder(probed, tmp_path / f"{key}.ckpt", *arguments)
    Image.fromarray(noise(40, 60, 3)).save(tmp_path / "image.png")
    expected = {}
    for key, run in runs.items():
        encoder, transform = crl.load(run)
        features = encoder(transform(tmp_path / "image.png")[None]).detach()
        expected[crl.export(run, out=tmp_path / f"{key}.pt", head=False)] = features
        expected[crl.export(run, out=tmp_path / f"{key}.safetensors")] = run.classifier.head(
            features
        )
    subprocess.run([sys.executable, "-c", STRANGER, *expected], cwd=tmp_path, check=True)
    for path, output in expected.items():
        np.testing.assert_allclose(np.load(f"{path}.npy"), output, rtol=1e-4, atol=1e-4)
    facts = json.loads((tmp_path / "vit.safetensors.json").read_text())
    call = "model = timm.create_model('test_vit', patch_size=8, num_classes=3, img_size=32)"
    assert (facts["constructor"][-1], facts["classes"]) == (call, NAMES)


def test_onnx_takes_any_batch_and_names_no_file(probed, tmp_path):
    run, path = probed[0], tmp_path / "model.onnx"
    assert main(["export", str(run.path), "--format", "onnx", "--out", str(path)]) == 0
    encoder, session = run.encoder(), onnxruntime.InferenceSession(path)
    for count in (1, 7):
        images = torch.rand(count, 3, 16, 16)
        inputs = {"images": ((images - encoder.mean) / encoder.std).numpy()}
        features, logits = session.run(["features", "logits"], inputs)
        np.testing.assert_allclose(features, expected := encoder(images).detach(), atol=1e-4)
        np.testing.assert_allclose(logits, run.classifier.head(expected), rtol=1e-4, atol=1e-4)
    assert b".py" not in path.read_bytes()


def test_an_export_that_differs_from_the_run_is_not_written(probed, tmp_path, monkeypatch):
    def wrong(*arguments, **options):
        lines = backbones.standalone_code(*arguments, **options)
        return [line.replace("ReLU", "GELU") for line in lines]

    monkeypatch.setattr(export_weights, "standalone_code", wrong)
    with pytest.raises(crl.UserError, match="fails its check: its outputs are up to"):
        crl.export(probed[0], out=tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_an_export_and_nothing_else(probed, tmp_path):
    for run in probed[:2]:
        crl.export(run, out=tmp_path / "a.pt")
    assert json.loads((tmp_path / "a.pt.json").read_text())["classes"] is None
    (tmp_path / "b.pt.json").write_text("{}")
    for out, options, message in [
        (run.checkpoint_path, {"format": "state_dict"}, "not an earlier export"),
        (tmp_path / "b.pt", {}, "not an earlier export"),
        (tmp_path / "c.bin", {}, "Give --format"),
        (tmp_path / "c.pt", {"format": "onnx"}, "no name for the format"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.export(run, out=out, **options)


def test_a_users_class_is_exported_with_its_own_constructor(probed, tmp_path):
    run = with_encoder(probed, tmp_path / "a.ckpt", "tests.support.TinyNet", 8, None, {"width": 5})
    state = torch.load(crl.export(run, out=tmp_path / "a.pt"))
    nn.Sequential(TinyNet(width=5), nn.Linear(20, 3)).load_state_dict(state)


def test_a_runs_values_enter_the_constructor_only_as_literals():
    options = {"a": "'); print(1); ('", "b=print(2), c": [1], "class": None}
    assert eval(call_code("dict", **options)) == options


def test_the_transform_gives_the_embedded_features(probed, tmp_path):
    run, _, data = probed
    arrays = np.load(crl.embed(run, data=data, out=tmp_path / "e.npz", batch_size=7))
    encoder, transform = crl.load(run)
    for opened in (str, Image.open):
        images = [pickle.loads(pickle.dumps(transform))(opened(path)) for path in arrays["paths"]]
        features = encoder(torch.stack(images)).detach()
        np.testing.assert_allclose(features, arrays["embeddings"], atol=1e-5)


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_predictions_repeat_the_probes_score_and_stay_text(probed, tmp_path):
    run, _, data = probed
    flags = ["--data", data, "--out", tmp_path / "p.csv", "--top", 9, "--batch_size", 8]
    assert main(["predict", str(run.path), *map(str, flags)]) == 0
    rows, data_index = read(tmp_path / "p.csv"), open_index(data)
    assert [row["path"] for row in rows] == sorted(map(str, data.rglob("*.png")))
    shown = ["-1", "'=1+1", NAMES[2]]
    for row in rows:
        assert {row[f"class{end}"] for end in ("", "_2", "_3")} == set(shown)
        chances = [float(row[f"probability{end}"]) for end in ("", "_2", "_3")]
        assert chances == sorted(chances, reverse=True)
        assert sum(chances) == pytest.approx(1, abs=1e-5)
    right = np.array([shown.index(row["class"]) for row in rows]) == data_index.labels
    test_set = np.isin(
        data_index.hashes, run.state.split.hashes[run.state.split.roles == Role.TEST]
    )
    assert right[test_set].mean() == pytest.approx(run.summary["probe/top1"])
    assert right.mean() > 0.9


def test_predict_needs_a_classifier_and_replaces_only_predictions(probed, tmp_path):
    run, pretrained, data = probed
    np.save(tmp_path / "a.npy", noise(3, 8, 8, 3))
    for source in (tmp_path / "a.npy", data):
        out = crl.predict(run, data=source, out=tmp_path / "p.csv")
    assert len(read(out)) == 45
    edited = write_csv(tmp_path / "e.csv", ["path", "class", "probability", "notes"], [])
    for source, options, message in [
        (pretrained, {"out": tmp_path / "q.csv"}, "has no classifier"),
        (run, {"out": edited}, "something other than predictions"),
        (run, {"out": shutil.copy(out, tmp_path / "m.csv"), "data": tmp_path / "m.csv"}, "itself"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.predict(source, **{"data": data} | options)
