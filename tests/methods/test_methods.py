"""The modules under a user's own Trainer."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import LastCheckpoint, Monitor
from crl_lightning.data import (
    LabeledDataModule,
    LatentClassDataModule,
    UnlabeledDataModule,
    load_corpus,
)
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import UserError
from crl_lightning.methods import LatentClass, LinearProbe, SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.networks.batchnorm import (
    SynchronizedBatchNorm,
)
from crl_lightning.optim import OptimizerConfig
from tests.support import Recorder, plain_trainer, same_weights, tiny_encoder, write_classes

TEST_PATTERNS = 2  # which a fit encodes once, to describe the encoder in its checkpoints


@pytest.mark.parametrize(
    ("kind", "options", "views"),
    [(SimCLR, {}, 16), (LatentClass, {}, 16), (LatentClass, {"negatives": 3, "block_size": 2}, 72)],
)
def test_a_step_is_one_forward_of_all_its_views(photos, kind, options, views):
    method, seen = kind(tiny_encoder(), OptimizerConfig("lars", lr=1.0), **options), []
    method.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    data = method.datamodule(load_corpus(photos, use_groups=True), image_size=8, batch_size=8)
    trainer = plain_trainer(max_steps=3, logger=Recorder(), log_every_n_steps=1)
    trainer.fit(method, data)
    assert seen == [TEST_PATTERNS] + [views] * 3
    assert len([row for row in trainer.logger.rows if "train/loss" in row]) == 3
    group = trainer.optimizers[0].param_groups[0]
    assert (group["initial_lr"], group["momentum"], group["weight_decay"]) == (8 / 256, 0.9, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "hinge", "negatives": 1},
        {"normalize": False, "temperature": 1.0, "block_size": 3},
    ],
)
def test_latent_class_learns_to_tell_digits_apart(options):
    method = LatentClass(tiny_encoder(), OptimizerConfig(lr=0.03), **options)
    corpus, views = load_corpus("sklearn:digits", use_groups=True), ViewsConfig(enabled=False)
    trainer = plain_trainer(
        max_steps=60, callbacks=Monitor(), logger=Recorder(), log_every_n_steps=0
    )
    trainer.fit(method, method.datamodule(corpus, image_size=8, batch_size=64, views=views))
    before, after = (row["monitor/bound/err_binary"] for row in trainer.logger.rows)
    assert after < before / 2
    lengths = method.project(method.encoder(torch.rand(4, 3, 8, 8))).norm(dim=1)
    assert torch.allclose(lengths, torch.ones(4)) == options.get("normalize", True)


def test_groups_of_one_image_train(tmp_path):
    data = LatentClassDataModule(write_classes(tmp_path, dict.fromkeys("abcdef", 1)), image_size=8)
    trainer = plain_trainer(max_steps=2)
    trainer.fit(LatentClass(tiny_encoder()), data)
    assert math.isfinite(trainer.callback_metrics["train/loss"])


@pytest.mark.parametrize("options", [{"negatives": 2}, {"rho": "uniform"}, None])
def test_a_datamodule_that_samples_otherwise_is_refused(photos, options):
    kind = LatentClassDataModule if options else UnlabeledDataModule
    with pytest.raises(UserError, match="same rho, negatives and block_size"):
        plain_trainer(max_steps=1).fit(
            LatentClass(tiny_encoder()), kind(photos, image_size=8, **options or {})
        )


def test_gradient_accumulation_skips_no_batch(photos):
    def batches(accumulate):
        seen = []
        spy = LambdaCallback(
            on_train_batch_start=lambda trainer, method, batch, index: seen.append(batch.views)
        )
        trainer = plain_trainer(max_epochs=2, accumulate_grad_batches=accumulate, callbacks=spy)
        trainer.fit(SimCLR(tiny_encoder()), UnlabeledDataModule(photos, image_size=8))
        return torch.stack(seen)

    assert torch.equal(batches(3), batches(1))


def test_a_users_own_loader_works_with_a_fixed_rate():
    loader = DataLoader([torch.rand(2, 4, 3, 8, 8)] * 2, batch_size=None)
    with pytest.raises(UserError, match="lr_scaling"):
        plain_trainer(max_epochs=1).fit(SimCLR(tiny_encoder()), loader)
    method = SimCLR(tiny_encoder(), OptimizerConfig(lr_scaling="none"))
    plain_trainer(max_epochs=1).fit(method, loader)
    assert not same_weights(method.encoder.state_dict(), tiny_encoder().state_dict())


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_several_processes_synchronise_every_batchnorm_until_the_end_of_the_fit(device, caplog):
    method = SimCLR(build_encoder("resnet18", 32))
    names, kinds = list(method.state_dict()), list(map(type, method.modules()))
    strategy = SimpleNamespace(root_device=torch.device(device))
    method.trainer = SimpleNamespace(world_size=2, is_global_zero=True, strategy=strategy)
    method.setup("fit")
    norms = [layer for layer in method.modules() if "BatchNorm" in type(layer).__name__]
    assert list(map(type, norms)) == [SynchronizedBatchNorm] * 21
    assert "not synchronised" not in caplog.text
    assert list(method.state_dict()) == names
    method.teardown("fit")
    assert list(map(type, method.modules())) == kinds


def test_a_checkpoint_loads_weights_only_whatever_the_arguments_were(photos, tmp_path):
    rho = {np.str_(name): np.float32(1) for name in ("ant", "bee", "cow")}
    optimizer = OptimizerConfig(
        lr=np.float64(0.01), warmup=np.float64(0.5), momentum=np.float32(0.5)
    )
    method = LatentClass(
        tiny_encoder(), optimizer, np.float64(0.3), rho=rho, output_dim=np.int64(4)
    )
    trainer = plain_trainer(max_steps=2)
    trainer.fit(method, LatentClassDataModule(photos, image_size=np.int64(8), rho=rho))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = LatentClass.load_from_checkpoint(
        tmp_path / "a.ckpt", encoder=tiny_encoder(1), weights_only=True
    )
    assert same_weights(loaded.state_dict(), method.state_dict())
    assert (loaded.temperature, loaded.optimizer_config.lr, loaded.rho) == (0.3, 0.01, rho)


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 11}])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_a_resumed_fit_with_workers_sees_the_batches_that_were_next(photos, tmp_path, length, hook):
    def save(trainer, *_):
        if trainer.global_step == (4 if hook == "on_train_epoch_end" else 6):
            trainer.save_checkpoint(tmp_path / "a.ckpt")

    def fit(resume=None):
        method = SimCLR(tiny_encoder())
        data = UnlabeledDataModule(photos, image_size=8, workers=2)  # 4 steps an epoch
        trainer = plain_trainer(callbacks=LambdaCallback(**{hook: save}), **length)
        trainer.fit(method, data, ckpt_path=resume)
        return method.state_dict()

    assert same_weights(fit(), fit(resume=tmp_path / "a.ckpt"))


def test_the_probe_leaves_the_encoder_as_it_was_and_encodes_each_image_once(photos, tmp_path):
    encoder, seen = tiny_encoder(dropout=0.5), []
    before = copy.deepcopy(encoder.state_dict())
    encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    probe, data = LinearProbe(encoder, 3).train(), LabeledDataModule(photos, image_size=8)
    trainer = plain_trainer(max_epochs=5, precision="bf16-mixed")
    trainer.fit(probe, data)
    scores = trainer.test(probe, data, verbose=False)[0]
    assert (scores["probe/top1"], sum(seen)) == (1.0, TEST_PATTERNS + 90)
    images = torch.rand(4, 3, 8, 8)
    logits = probe.train()(images)
    assert same_weights(encoder.state_dict(), before)
    assert not any(parameter.requires_grad for parameter in encoder.parameters())
    trainer.save_checkpoint(tmp_path / "probe.ckpt")
    loaded = LinearProbe.load_from_checkpoint(
        tmp_path / "probe.ckpt", encoder=tiny_encoder(1), weights_only=True
    )
    assert torch.equal(loaded(images), logits)


def test_the_probe_is_refitted_on_all_of_train_and_on_none_of_val(tmp_path):
    for seed, name in enumerate(["train", "val", "test"]):
        write_classes(tmp_path / name, {"a": 6, "b": 6}, seed)
    probe, data = LinearProbe(tiny_encoder(), 2), LabeledDataModule(tmp_path, image_size=8)
    plain_trainer(max_epochs=1).fit(probe, data)
    assert len(data.corpus.rows(Role.VALIDATION)) == 12
    paths = [data.corpus.labeled.images.path(row) for row in probe.train_features.rows]
    assert paths == sorted(map(str, (tmp_path / "train").rglob("*.png")))


def test_the_probe_keeps_the_split_of_the_pretraining(photos):
    encoder, corpus = tiny_encoder(), load_corpus(photos, split_seed=5)
    plain_trainer(max_steps=1).fit(SimCLR(encoder), UnlabeledDataModule(corpus, image_size=8))
    labeled = LabeledDataModule(photos, image_size=8)
    plain_trainer(max_epochs=1).fit(LinearProbe(encoder, 3), labeled)
    np.testing.assert_array_equal(labeled.corpus.roles, corpus.roles)


def test_callbacks_save_the_fitted_probe_and_it_refuses_other_classes(photos, tmp_path):
    callbacks = [ModelCheckpoint(tmp_path, "theirs"), LastCheckpoint(tmp_path / "ours.ckpt")]
    trainer = plain_trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=True)
    data = LabeledDataModule(photos, image_size=8)
    trainer.fit(LinearProbe(tiny_encoder(), 3), data)
    others = write_classes(tmp_path / "others", {"ant": 5, "cow": 5, "dog": 5})
    for name in ("theirs.ckpt", "ours.ckpt"):
        probe = LinearProbe.load_from_checkpoint(tmp_path / name, encoder=tiny_encoder())
        assert plain_trainer().test(probe, data, verbose=False)[0]["probe/top1"] == 1
        with pytest.raises(UserError, match="Give both the same"):
            plain_trainer().test(probe, LabeledDataModule(others, image_size=8))
