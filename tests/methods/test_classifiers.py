import copy

import numpy as np
import pytest
import torch
from torch import nn

from crl_lightning import UserError
from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import ClassifierMonitor
from crl_lightning.data import (
    LabeledDataModule,
    SupervisedDataModule,
    UnlabeledDataModule,
    load_corpus,
)
from crl_lightning.data.modules.supervised import with_labels
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods import FineTune, LinearProbe, SimCLR
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig
from tests.support import plain_trainer, same_weights, tiny_encoder, write_classes

PLAIN_SGD = OptimizerConfig("sgd", 0.1, "none", weight_decay=0, momentum=0, warmup=0)


def test_a_share_of_the_labels_is_stratified_nested_and_never_held_out(tmp_path):
    corpus = load_corpus(write_classes(tmp_path, {"a": 100, "b": 25, "c": 5}))
    shares = [with_labels(corpus, share).pretrain_rows for share in (0.01, 0.1, 0.5, 1)]
    counts = [np.bincount(corpus.labeled.labels[rows]).tolist() for rows in shares]
    assert counts[:3] == [[1, 1, 1], [8, 2, 1], [40, 10, 2]]
    assert set(shares[0]) < set(shares[1]) < set(shares[2]) < set(shares[3])
    np.testing.assert_array_equal(shares[3], corpus.rows(Role.TRAIN))
    assert set(with_labels(corpus, 0.1, seed=1).pretrain_rows) != set(shares[1])


def test_views_come_with_their_own_labels(photos):
    data = SupervisedDataModule(photos, image_size=8, batch_size=16)
    batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
    views, labels = batch.views, batch.labels
    assert torch.equal(views[0].mean(dim=(2, 3)).argmax(dim=1), labels)  # red, green and blue


def test_each_layer_steps_at_its_share_of_the_rate(photos):
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(48, 6), nn.Tanh(), nn.Linear(6, 5), nn.LayerNorm(5)]
    module = FineTune(Encoder(nn.Sequential(*layers), 4), 3, PLAIN_SGD, layer_decay=0.5)
    nn.init.normal_(module.head.weight)
    data, by_hand = SupervisedDataModule(photos, image_size=4, batch_size=16), copy.deepcopy(module)
    batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
    views, labels = batch.views, batch.labels
    nn.functional.cross_entropy(by_hand(views[0]), labels).backward()
    plain_trainer(max_steps=1).fit(module, data)
    rates = [0.025, 0.025, 0.05, 0.05, 0.05, 0.05, 0.1, 0.1]
    for after, before, rate in zip(module.parameters(), by_hand.parameters(), rates, strict=True):
        torch.testing.assert_close(before - after, rate * before.grad, rtol=1e-3, atol=1e-7)


def test_fine_tuning_after_a_probe_trains_the_encoder_and_keeps_its_split(photos, tmp_path):
    encoder, corpus = tiny_encoder(), load_corpus(photos, split_seed=5)
    plain_trainer(max_steps=1).fit(SimCLR(encoder), UnlabeledDataModule(corpus, image_size=8))
    plain_trainer(max_epochs=1).fit(
        LinearProbe(encoder, 3), LabeledDataModule(photos, image_size=8)
    )
    before, monitor = copy.deepcopy(encoder.state_dict()), ClassifierMonitor(compare=True)
    module, data = FineTune(encoder, 3), SupervisedDataModule(photos, image_size=8, batch_size=8)
    trainer = plain_trainer(max_epochs=3, callbacks=[monitor])
    trainer.fit(module, data)
    np.testing.assert_array_equal(data.sampler.rows, corpus.rows(Role.TRAIN))
    assert trainer.test(module, data, verbose=False)[0]["finetune/top1"] == 1
    assert "100.0% against 100.0% for a linear probe" in monitor.verdict.evidence
    assert encoder.split.used_labels
    weights = {k: v for k, v in encoder.state_dict().items() if k.startswith("backbone")}
    assert not any(torch.equal(value, before[name]) for name, value in weights.items())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = FineTune.load_from_checkpoint(tmp_path / "a.ckpt", encoder=tiny_encoder(1))
    assert same_weights(loaded.state_dict(), module.state_dict())


def test_a_probe_by_sgd_leaves_the_encoder_alone_and_folds_into_one_layer(photos, tmp_path):
    encoder = tiny_encoder(dropout=0.5)
    before, probe = (
        copy.deepcopy(encoder.state_dict()),
        LinearProbe(encoder, 3, optimizer=PLAIN_SGD),
    )
    with pytest.raises(UserError, match="with a SupervisedDataModule"):
        plain_trainer(max_epochs=1).fit(probe, LabeledDataModule(photos, image_size=8))
    data = SupervisedDataModule(photos, image_size=8, batch_size=8, views=ViewsConfig(jitter=0))
    trainer = plain_trainer(max_epochs=4)
    trainer.fit(probe, data)
    assert trainer.test(probe, data, verbose=False)[0]["probe/top1"] == 1
    assert same_weights(encoder.state_dict(), before)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = LinearProbe.load_from_checkpoint(tmp_path / "a.ckpt", encoder=tiny_encoder(1)).eval()
    images = torch.rand(4, 3, 8, 8)
    torch.testing.assert_close(probe.linear_head().logits(encoder(images)), loaded(images))
