import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
import yaml

import crl_lightning as crl
from crl_lightning.augment.pipeline import _albumentations
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.settings import read_settings, recipe_names
from crl_lightning.data.decoding.store import Store
from crl_lightning.data.splitting.record import Role
from crl_lightning.files import plain
from crl_lightning.methods import Method
from crl_lightning.optim import OptimizerConfig
from crl_lightning.reporting.record import flat_settings
from tests.support import (
    QUICK,
    ROOT,
    TinyNet,
    checkpoint_of,
    same_weights,
    write_classes,
    write_image,
)

pytestmark = pytest.mark.usefixtures("brisk")
TINY = {**QUICK, "encoder": "tests.support.TinyNet", "image_size": 8, "epochs": 2}


class Twins(Method):
    """A user's method: all that it takes is a constructor and a loss."""

    def __init__(self, encoder, optimizer=None, weight: float = 1.0):
        super().__init__(encoder, optimizer)
        self.weight = weight

    def compute_loss(self, views):
        first, second = self.encoder(views.flatten(0, 1)).chunk(2)
        return self.weight * (first - second).square().mean()


def weights(run):
    return run.state.weights


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.slow
def test_the_saved_config_reruns_from_anywhere_to_the_same_weights(photos, tmp_path, monkeypatch):
    A = _albumentations()
    monkeypatch.chdir(photos.parent)
    first = crl.pretrain(
        data=Path(photos.name),
        out=tmp_path / "a",
        method={"name": "latent_class", "rho": {"ant": 1, "bee": 2, "cow": np.float32(1)}},
        optimizer=OptimizerConfig("lars"),
        views={"albumentations": A.Compose([A.RandomResizedCrop((12, 12)), A.Normalize()])},
        seed=np.int64(3),
        **TINY | {"image_size": None},
    )
    monkeypatch.chdir(tmp_path)
    second = crl.pretrain("a/config.yaml", out="b")
    assert checkpoint_of(first)["config"] == yaml.safe_load(
        (first.path / "config.yaml").read_text()
    )
    assert first.encoder().image_size == 12
    assert same_weights(weights(first), weights(second))
    assert not same_weights(weights(first), weights(crl.pretrain("a/config.yaml", out="c", seed=4)))


def test_zero_epochs_saves_the_encoder_that_a_longer_run_calls_untrained(photos, tmp_path):
    config = crl.PretrainConfig(data=str(photos), encoder="small_cnn")
    untrained = crl.pretrain(config, out=tmp_path / "a", epochs=0, **QUICK)
    trained = crl.pretrain(config, out=tmp_path / "b", epochs=1, **QUICK)
    assert same_weights(
        untrained.encoder().state_dict(), trained.source().encoders().untrained.state_dict()
    )
    assert not same_weights(untrained.encoder().state_dict(), trained.encoder().state_dict())
    for name in ("probe/top1", "knn/top1", "fewshot/1", "fewshot/5"):
        assert untrained.summary[name] == trained.summary[f"untrained/{name}"]


def test_no_held_out_image_is_read_before_the_last_step(photos, tmp_path, monkeypatch):
    loaded, load = [], Store.load

    def spy(self, rows):
        loaded.append(
            (
                rows,
                (tmp_path / "last.ckpt").exists() and crl.Run(tmp_path).state.step,
            )
        )
        return load(self, rows)

    monkeypatch.setattr(Store, "load", spy)
    run = crl.pretrain(data=photos, out=tmp_path, **TINY)
    data_index = crl.data.indexing.data_index.open_index(photos)
    test_set = np.flatnonzero(
        np.isin(data_index.hashes, run.state.split.hashes[run.state.split.roles == Role.TEST])
    )
    steps = [step for rows, step in loaded if np.isin(rows, test_set).any()]
    assert steps == [run.summary["step"]] * 3  # once for each encoder, and once for the views
    assert (len(test_set), run.state.split.trained.sum()) == (18, 72)


def test_without_labels_it_trains_and_says_that_there_are_no_scores(tmp_path, capsys):
    run = crl.pretrain(data=write_classes(tmp_path / "flat", {".": 12}), out=tmp_path / "a", **TINY)
    assert not [name for name in run.summary if "top1" in name or "bound/" in name]
    assert run.summary["verdict"] == "no collapse seen; quality unknown without labels"
    assert 1 < run.summary["health/rankme"] <= 12
    assert "No scores" in capsys.readouterr().out


def test_a_method_by_class_path_gets_its_flags_the_monitor_and_the_probe(photos, tmp_path):
    method = {"name": f"{__name__}.Twins", "weight": "0"}
    summary = crl.pretrain(data=photos, out=tmp_path, method=method, **TINY).summary
    assert summary["train/loss"] == 0
    assert {"monitor/bound/lemma_bound", "bound/L_mu", "probe/top1"} <= summary.keys()


def test_an_out_that_holds_another_run_is_never_touched(photos, tmp_path, capsys):
    data, out = shutil.copytree(photos, tmp_path / "data"), tmp_path / "a"
    crl.pretrain(data=data, out=out, **TINY)
    before = contents(out)
    crl.pretrain(data=data, out=out, **TINY)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(crl.UserError, match=r"its method.temperature is 0.2, not 0.5"):
        crl.pretrain(data=data, out=out, method={"temperature": 0.5}, **TINY)
    with pytest.raises(crl.UserError, match="different run"):
        crl.probe(out, out=out, **QUICK)
    with filelock.FileLock(out / ".lock"), pytest.raises(crl.UserError, match="Another job"):
        crl.pretrain(data=data, out=out, **TINY)
    write_image(data / "ant" / "000.png", seed=99)
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.pretrain(data=data, out=out, **TINY)
    assert contents(out) == before
    (out / "config.yaml").write_text(
        (out / "config.yaml").read_text().replace("epochs: 2", "epochs: 3")
    )
    with pytest.raises(crl.UserError, match="its epochs is 2, not 3"):
        crl.pretrain(out / "config.yaml")
    (out / "config.yaml").unlink()
    shutil.rmtree(out / "checkpoints")
    (out / "last.ckpt").unlink()
    with pytest.raises(crl.UserError, match="already has a summary"):
        crl.pretrain(data=data, out=out, **TINY)


def test_runs_without_an_out_get_folders_of_their_own(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [crl.pretrain(data=photos, **TINY | {"epochs": 0}).path for _ in range(2)]
    assert paths == [tmp_path / "runs" / "simclr-1", tmp_path / "runs" / "simclr-2"]


def test_a_module_object_is_copied_and_is_only_rebuilt_if_it_comes_out_the_same(photos, tmp_path):
    module = TinyNet(activation="tanh")
    before = json.dumps(module.convolution.weight.tolist())
    run = crl.pretrain(data=photos, out=tmp_path, **TINY | {"encoder": module})
    assert json.dumps(module.convolution.weight.tolist()) == before
    with pytest.raises(crl.UserError, match="does not compute what it did"):
        run.encoder()
    with pytest.raises(crl.UserError, match="do not fit the encoder"):
        run.encoder(TinyNet(activation="tanh", norm=False))
    with pytest.raises(crl.UserError, match="was a Python object"):
        crl.pretrain(tmp_path / "config.yaml", out=tmp_path / "again")
    with pytest.raises(crl.UserError, match="starting weights"):
        crl.pretrain(data=photos, out=tmp_path, **TINY | {"encoder": TinyNet(width=4)})
    restored = run.encoder(TinyNet(activation="tanh")).backbone.convolution.weight
    assert torch.equal(restored, weights(run)["encoder.backbone.convolution.weight"])


@pytest.mark.slow
def test_a_module_with_an_unused_layer_trains_on_two_processes(photos, tmp_path):
    module = TinyNet()
    module.classifier = torch.nn.Linear(32, 10)
    run = crl.pretrain(data=photos, out=tmp_path, devices=2, **TINY | {"encoder": module})
    trained = run.encoder(module).backbone
    assert torch.equal(trained.classifier.weight, module.classifier.weight)
    assert not torch.equal(trained.convolution.weight, module.convolution.weight)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["present", "absent"])
def test_asking_to_compile_works_with_and_without_a_compiler(photos, tmp_path, compiler):
    if compiler == "present" and not shutil.which("g++"):
        pytest.skip("no C++ compiler")
    settings = TINY | {"data": str(photos), "trainer.precision": "32-true", "optimizer.name": "sgd"}
    settings |= {"views.jitter": 0, "views.grayscale": 0}  # quicker to compile
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    absent = {"CXX": "/absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = [
        "--config",
        tmp_path / "job.yaml",
        "--trainer.compile",
        "true",
        "--out",
        tmp_path / "a",
    ]
    result = subprocess.run(
        [sys.executable, ROOT / "train.py", *flags],
        env=os.environ | (absent if compiler == "absent" else {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert ("not compiled" in result.stdout) == (compiler == "absent") == ("C++" in result.stderr)
    eager = crl.pretrain(out=tmp_path / "b", **settings).encoder()
    torch.testing.assert_close(
        crl.Run(tmp_path / "a").encoder().test_output(), eager.test_output(), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_is_valid_and_takes_effect(recipe):
    settings = read_settings(recipe)
    config = parse_settings(crl.PretrainConfig, settings)
    assert all(
        flat_settings(plain(config))[name] == value
        for name, value in flat_settings(settings).items()
    )
