"""`--encoder` and `--weights` in the commands that otherwise take a run."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.networks.input_spec import IMAGENET_MEAN
from tests.gpus import needs_gpus
from tests.support import QUICK, TinyNet, same_weights

pytestmark = pytest.mark.usefixtures("brisk")
CPU = {"trainer": QUICK["trainer"]}


class Unpooled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 3, 2), nn.ReLU())


@pytest.fixture
def pair():
    return {"teacher": TinyNet().state_dict(), "student": TinyNet().state_dict()}


@pytest.fixture
def named(pair, tmp_path):
    torch.save(pair, tmp_path / "w.pt")
    return {"encoder": "tests.support.TinyNet", "weights": tmp_path / "w.pt", "image_size": 8}


def test_embeddings_and_diagnoses_are_those_of_a_probes_run(named, photos, tmp_path):
    named |= {"weights_prefix": "student", "mean": [0.5], "std": [0.25], "data": photos}
    run = crl.probe(out=tmp_path / "a", label_curve=False, **named, **QUICK)
    ours = np.load(crl.embed(out=tmp_path / "a.npz", **named, **CPU))
    theirs = np.load(crl.embed(run, data=photos, out=tmp_path / "b.npz", **CPU))
    for name in ("embeddings", "split"):
        np.testing.assert_array_equal(ours[name], theirs[name])
    ours = crl.diagnose(out=tmp_path / "b", **named, **CPU).summary
    assert "file of weights" in ours["certificate/withheld"]
    theirs = crl.diagnose(run, data=photos, out=tmp_path / "c", **CPU).summary
    assert ours["bound/L_mu"] == theirs["bound/L_mu"]


@pytest.mark.slow
def test_a_pretraining_resumes_without_its_file_but_not_with_another(named, pair, photos, tmp_path):
    settings = {"data": photos, "max_steps": 2, "out": tmp_path / "a", **QUICK}
    run = crl.pretrain(**named, **settings)
    trained, first = run.source().encoders()
    assert same_weights(first.backbone.state_dict(), pair["teacher"])
    assert run.state.config.freeze_batchnorm and run.state.history().stage.warm
    assert "file of weights" in run.summary["certificate/withheld"]

    moved = named["weights"].rename(tmp_path / "moved.pt")
    for again in (named, {}, named | {"weights": moved}):
        (run.path / "summary.json").unlink()
        resumed = crl.pretrain(**again, **settings)
        assert same_weights(resumed.encoder().state_dict(), trained.state_dict())
    torch.save(pair["student"], moved)
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.pretrain(weights=moved, **settings)

    moved.unlink()
    child = crl.pretrain(init_from=run, epochs=0, out=tmp_path / "b", **QUICK)
    assert same_weights(child.encoder().state_dict(), trained.state_dict())
    assert child.state.config.starts_published
    with pytest.raises(crl.UserError, match="--init_from brings its own weights"):
        crl.pretrain(init_from=run, weights=tmp_path / "x.pt", out=tmp_path / "c", **QUICK)


def test_maes_weights_get_imagenets_normalisation_and_keep_their_positions(photos, tmp_path):
    args = {"patch_size": 4, "embed_dim": 16, "depth": 1}
    state = crl.networks.build_encoder("timm:test_vit", 8, args=args).backbone.state_dict()
    torch.save({"model": state | {"mask_token": torch.ones(1)}}, tmp_path / "w.pt")
    shape = {"encoder": "timm:test_vit", "encoder_args": args, "image_size": 8}
    start = {"weights": tmp_path / "w.pt", "method": "masked", "epochs": 0}
    encoder = crl.pretrain(data=photos, out=tmp_path / "a", **shape, **start, **QUICK).encoder()
    assert encoder.form.mean == IMAGENET_MEAN
    assert same_weights(encoder.backbone.state_dict(), state)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --encoder resnet18 --data {0} --out p.csv", "need a classifier"),
        ("embed --data {0} --out e.npz", "Give either"),
        ("embed {0} --image_size 8 --data {0} --out e.npz", "A run brings its own"),
        ("diagnose --embeddings e.npz --weights w.pt", "does not go with --embeddings"),
        ("pretrain --data {0} --weights w.pt", "Name the --encoder"),
        ("pretrain --data {0} --encoder resnet18 --weights w.pt", "Give --image_size"),
        ("probe --data {0} --encoder resnet18 --weights_prefix a", "goes with --weights"),
    ],
)
def test_mistakes_are_explained(photos, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert main(line.format(photos).split()) == 2
    assert message in capsys.readouterr().err


class TestOnGpus:
    pytestmark = needs_gpus(1)

    def test_a_map_is_averaged_as_on_the_cpu(self, photos, tmp_path):
        torch.save(Unpooled().state_dict(), tmp_path / "w.pt")
        named = {"encoder": Unpooled(), "weights": tmp_path / "w.pt", "image_size": 8}
        files = [
            crl.embed(
                data=photos,
                out=tmp_path / f"{kind}.npz",
                devices=1,
                trainer={"accelerator": kind},
                **named,
            )
            for kind in ("cpu", "cuda")
        ]
        np.testing.assert_allclose(*(np.load(file)["embeddings"] for file in files), atol=1e-5)


def test_the_command_exports_a_file_of_weights(named, pair, tmp_path, capsys):
    flags = [f"--{name}={value}" for name, value in named.items()]
    flags += ["--mean=[0.5]", "--std=[0.25]", "--encoder_args.activation=tanh"]
    assert main(["export", *flags, f"--out={tmp_path}/e.pt"]) == 0
    assert same_weights(torch.load(tmp_path / "e.pt"), pair["teacher"])
    assert json.loads((tmp_path / "e.pt.json").read_text())["preprocessing"]["std"] == [0.25] * 3
    assert "the teacher" in capsys.readouterr().out
    with pytest.raises(crl.UserError, match="Give --image_size"):
        crl.export(encoder="resnet18", out=tmp_path / "f.pt")


@pytest.mark.parametrize("name", ["e.pt", pytest.param("e.onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("encoder", [Unpooled(), f"{__name__}.Unpooled"])
def test_exports_average_a_map_too(tmp_path, encoder, name):
    crl.export(encoder=encoder, image_size=8, out=tmp_path / name)
    facts = json.loads((tmp_path / f"{name}.json").read_text())
    assert facts["features"] == 6 and facts["largest_difference"] < 1e-5
