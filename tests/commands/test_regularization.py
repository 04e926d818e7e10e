"""`crl finetune --unlabeled`."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from timm.layers import BatchNormAct2d
from torch import nn

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data import RegularizedDataModule, SupervisedDataModule, load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods import Autoencoder, FineTune, RegularizationConfig, Regularized, SimCLR
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import (
    SynchronizedBatchNorm,
    SynchronizedBatchNormAct,
    synchronize_batch_norms,
)
from crl_lightning.optim import OptimizerConfig
from tests.support import (
    QUICK,
    checkpoint_of,
    plain_trainer,
    read_metrics,
    same_weights,
    tiny_encoder,
    write_classes,
    write_csv,
)

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}
TINY = {**FP32, "encoder": "tests.support.TinyNet", "image_size": 8}
SGD = OptimizerConfig("sgd", lr=0.1, lr_scaling="none", weight_decay=0, warmup=0)


@pytest.fixture(scope="module")
def others(photos, tmp_path_factory):
    """Images of another colour and size, among copies of every labelled one."""
    folder = write_classes(tmp_path_factory.mktemp("others"), {"a": 0, "b": 0, "c": 0, "d": 60})
    write_classes(folder / "large", {".": 10}, seed=5, size=(30, 40))
    shutil.copytree(photos, folder / "copies")
    return folder


def fit(corpus, weight, steps=1, **encoder):
    method = Autoencoder(tiny_encoder(**encoder), code_dim=8)
    module = Regularized(method, 3, SGD, RegularizationConfig(weight), layer_decay=1)
    data = RegularizedDataModule(corpus, method.datamodule, image_size=8, batch_size=16)
    plain_trainer(max_steps=steps).fit(module, data)
    return module


def test_the_weight_scales_what_reaches_the_encoder_and_not_the_methods_head(photos, others):
    corpus = load_corpus(others, photos)
    none, one, three = (fit(corpus, weight) for weight in (0, 1, 3))
    start, once, thrice = (m.encoder.backbone.convolution.weight for m in (none, one, three))
    assert (once - start).norm() > 1e-4
    torch.testing.assert_close(thrice - start, 3 * (once - start), rtol=1e-3, atol=1e-6)
    heads = [module.method.decoder.state_dict() for module in (none, one, three)]
    torch.testing.assert_close(heads[0], heads[1])
    torch.testing.assert_close(heads[2], heads[1])
    assert not same_weights(heads[0], Autoencoder(tiny_encoder(), code_dim=8).decoder.state_dict())


def test_a_weight_of_zero_is_plain_fine_tuning_batchnorm_included(photos, others):
    corpus, plain = load_corpus(others, photos), FineTune(tiny_encoder(), 3, SGD, layer_decay=1)
    plain_trainer(max_steps=5).fit(plain, SupervisedDataModule(corpus, image_size=8, batch_size=16))
    torch.testing.assert_close(fit(corpus, 0, 5).encoder.state_dict(), plain.encoder.state_dict())


def test_a_shared_encoder_is_synchronised_once():
    layers = nn.Conv2d(3, 4, 8), BatchNormAct2d(4), nn.Flatten()
    module = Regularized(SimCLR(Encoder(nn.Sequential(*layers), 8)), 3)
    synchronize_batch_norms(module)
    synchronize_batch_norms(module.method)
    assert type(module.encoder.backbone[1]) is SynchronizedBatchNormAct
    assert type(module.method.head[1]) is SynchronizedBatchNorm
    assert module.method.encoder is module.encoder


def test_held_out_images_go_by_whole_groups(photos, tmp_path):
    write_classes(tmp_path, {".": 90}, seed=3)
    rows = [(f"{index:03}.png", index // 3) for index in range(90)]
    corpus = load_corpus(write_csv(tmp_path / "clips.csv", ["path", "group"], rows), photos)
    data = RegularizedDataModule(corpus, SimCLR(tiny_encoder()).datamodule, image_size=8)
    trained, held = (set(part.sampler.rows // 3) for part in (data.unlabeled, data._held_out))
    assert (len(trained), len(held), len(trained | held)) == (24, 6, 30)


def test_no_held_out_image_is_trained_on_and_the_run_reruns(photos, others, tmp_path, monkeypatch):
    drawn, original = [], RegularizedDataModule.on_after_batch_transfer

    def noting(self, batch, index):
        drawn.extend(self.unlabeled.corpus.data.hashes[batch.unlabeled.rows])
        return original(self, batch, index)

    monkeypatch.setattr(RegularizedDataModule, "on_after_batch_transfer", noting)
    settings = {**TINY, "data": photos, "max_steps": 15, "views.flip": 0}
    run = crl.finetune(out=tmp_path / "a", unlabeled=others, scratch=False, **settings)
    split, config = run.state.split, checkpoint_of(run)["config"]
    nodes = np.searchsorted(split.hashes, np.unique(drawn))
    assert (split.roles[nodes] == Role.TRAIN).all() and split.trained[nodes].all()
    assert 100 < len(nodes) <= 70 + 57 - 16  # less one held-out batch
    assert np.isin(open_index(photos).hashes, drawn).sum() > 40
    assert (config["views"]["jitter"], config["unlabeled_views"]["jitter"]) == (0, 0.8)
    assert config["views"]["flip"] == config["unlabeled_views"]["flip"] == 0
    assert "regularization/met" not in run.summary
    again = crl.finetune(config=run.path / "config.yaml", out=tmp_path / "b")
    assert same_weights(again.state.weights, run.state.weights)
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.finetune(out=run.path, unlabeled=photos)
    with pytest.raises(crl.UserError, match="holds a different run"):
        crl.pretrain(out=run.path, data=photos)


@pytest.mark.slow
def test_the_method_its_options_and_its_head_come_from_the_run(photos, tmp_path, capsys):
    method = {"name": "autoencoder", "code_dim": 8}
    run = crl.pretrain(data=photos, method=method, max_steps=2, out=tmp_path / "a", **TINY)
    flags = f"finetune {run.path} --unlabeled {photos} --method.noise 0.1 --optimizer.lr 0"
    flags += f" --max_steps 1 --scratch --wandb.mode disabled --devices 1 --out {tmp_path / 'b'}"
    assert main(flags.split()) == 0
    tuned = checkpoint_of(crl.Run(tmp_path / "b"))
    assert tuned["config"]["method"] == checkpoint_of(run)["config"]["method"] | {"noise": 0.1}
    for name in ("decoder.spread.weight", "center"):
        assert torch.equal(tuned["state_dict"][f"method.{name}"], run.state.weights[name])
    assert yaml.safe_load((tmp_path / "b/scratch/config.yaml").read_text())["unlabeled"] is None
    assert "bound/L_mu" in crl.diagnose(tmp_path / "b", out=tmp_path / "c").summary
    for fresh in (False, True):
        capsys.readouterr()
        settings = {"unlabeled": photos, "reinitialize": fresh, "max_steps": 1, **FP32}
        later = crl.finetune(tmp_path / "b", out=tmp_path / str(fresh), **settings)
        assert checkpoint_of(later)["config"]["method"] == tuned["config"]["method"]
        assert ("with a new head" in capsys.readouterr().out) is fresh


def test_pairs_from_the_classes_count_as_labels(photos, tmp_path):
    settings = {**TINY, "data": photos, "method": "latent_class", "max_steps": 1}
    run = crl.finetune(out=tmp_path / "a", unlabeled=photos, label_fraction=0.1, **settings)
    assert run.summary["data/labels"] >= 57 - 16
    with pytest.raises(crl.UserError, match="draws pairs from groups"):
        crl.finetune(out=tmp_path / "b", unlabeled=photos / "ant", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "met"), [(0.36, True), (5, True), (0, False)])
def test_the_weight_follows_the_threshold(tmp_path, threshold, met):
    settings = {**TINY, "data": "sklearn:digits", "unlabeled": "sklearn:digits", "max_steps": 200}
    settings |= {"method": {"name": "autoencoder", "decoder": "linear"}, "encoder_args.width": 3}
    settings |= {"views.enabled": False, "optimizer.lr": 0.05, "batch_size": 32}
    rule = {"threshold": threshold, "weight": 0.1}
    summary = crl.finetune(out=tmp_path, regularization=rule, **settings).summary
    loss, slack, weight = (summary[f"regularization/{n}"] for n in ("held_out", "slack", "weight"))
    assert slack == pytest.approx(threshold - loss)
    assert summary["regularization/met"] is met is (summary["verdict"] != "threshold unmet")
    rows = read_metrics(tmp_path)
    assert next(row["step"] for row in rows if "regularization/slack" in row) == 0
    weights = [row["regularization/weight"] for row in rows if "regularization/weight" in row]
    if threshold == 5:
        assert weight == 0 and loss > 0.36  # so the tighter one does restrict
    else:
        assert max(weights) > 1 and (met or weights == sorted(weights))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "autoencoder", "unlabeled": None}, "--method goes with --unlabeled"),
        ({"regularization.threshold": 1, "unlabeled": None}, "goes with --unlabeled"),
        ({"regularization.weight": -1}, "use 0 or more"),
        ({"regularization.threshold": float("nan")}, "use a number"),
        ({"regularization.batch_size": 40}, "too few to hold out one batch of 40"),
        ({"method": "masked"}, "needs a plain ViT"),
        ({"method.mask_ratio": 0.5}, "mask_ratio"),
        ({"unlabeled": "absent"}, "absent"),
    ],
)
def test_mistakes_leave_nothing(photos, tmp_path, settings, message):
    with pytest.raises(crl.UserError, match=message):
        crl.finetune(out=tmp_path / "a", **{**TINY, "data": photos, "unlabeled": photos} | settings)
    assert not (tmp_path / "a").exists()
