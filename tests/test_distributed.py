"""Real processes must give the losses, gradients, batches and scores of one process."""

import math
import os
import signal
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from crl_lightning import distributed, signals
from crl_lightning.callbacks import (
    GradientCache,
    LastCheckpoint,
    Monitor,
    SaveOnSignal,
    TrainingLog,
)
from crl_lightning.data import LabeledDataModule, LatentClassDataModule, UnlabeledDataModule
from crl_lightning.losses import latent_class_loss, nt_xent, tiles
from crl_lightning.methods import LatentClass, LinearProbe, SimCLR
from crl_lightning.optim import OptimizerConfig
from tests.stopping import TIMED
from tests.support import (
    Recorder,
    on_ranks,
    plain_trainer,
    same_weights,
    tiny_encoder,
    write_classes,
)

pytestmark = pytest.mark.slow

GLOBAL_BATCH = 6
LOSSES = {
    "nt_xent": lambda z: nt_xent(z, 0.5),
    "logistic": lambda z: latent_class_loss(z[0], z[1:], temperature=0.5),
    "hinge": lambda z: latent_class_loss(z[0], z[1:], temperature=0.5, loss="hinge"),
}
TILED = mock.patch.multiple(tiles, TILE_SCORES={"cpu": 0, "cuda": 0}, _FEWEST_ROWS=2)


def own_share(views):
    return views.chunk(distributed.world_size(), dim=1)[distributed.rank()]


def gradient(loss):
    torch.manual_seed(0)
    model = nn.Linear(5, 4).double()
    inputs = torch.randn(2, GLOBAL_BATCH, 5, dtype=torch.float64)
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed.world_size() > 1 else model
    loss(wrapped(own_share(inputs))).backward()
    return model.weight.grad


def loss_facts():
    def detached_backward(ctx, gradient):
        return gradient.chunk(distributed.world_size())[distributed.rank()]

    def mean_loss(views):
        return float(distributed.mean_over_ranks(nt_xent(own_share(views), 0.5)))

    with mock.patch.object(distributed._Gather, "backward", staticmethod(detached_backward)):
        mutant = gradient(LOSSES["nt_xent"])
    with TILED:
        tiled = {name: gradient(loss) for name, loss in LOSSES.items()}
    return {
        "tiled": tiled,
        "gradients": {name: gradient(loss) for name, loss in LOSSES.items()},
        "mutant": mutant,
        "orthogonal": mean_loss(torch.eye(GLOBAL_BATCH).expand(2, -1, -1)),
        "constant": mean_loss(torch.ones(2, GLOBAL_BATCH, 3)),
    }


def train(method_class, photos, chunk_size=None, **options):
    """Plain SGD on a network with no BatchNorm, where chunks can match a whole batch."""
    optimizer = OptimizerConfig("sgd", lr=0.1, lr_scaling="none")
    method = method_class(tiny_encoder(norm=False), optimizer, output_dim=None, **options)
    data_class = LatentClassDataModule if method_class is LatentClass else UnlabeledDataModule
    data = data_class(photos, image_size=8, batch_size=12, **options)
    logger = Recorder()
    callbacks = [TrainingLog(1), GradientCache(chunk_size), Monitor(2)]
    plain_trainer(max_steps=4, logger=logger, callbacks=callbacks, log_every_n_steps=0).fit(
        method, data
    )
    return method.state_dict(), logger.rows


def train_with_batchnorm(photos, callbacks):
    method = SimCLR(tiny_encoder(dropout=0.2))
    data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
    plain_trainer(max_steps=4, callbacks=callbacks).fit(method, data)
    return dict(method.named_parameters())


def late_saves(photos, path):
    """The steps of the saves and of the stop, if flags come a step late as on GPUs."""
    saved, last = [], LastCheckpoint(path, every_seconds=1e9)

    def signal_one_rank(trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (trainer.world_size - 1, 4):
            os.kill(os.getpid(), signal.SIGTERM)

    spy = pl.callbacks.LambdaCallback(
        on_train_batch_end=signal_one_rank,
        on_save_checkpoint=lambda trainer, *_: saved.append(trainer.global_step),
    )
    late = mock.patch.dict(distributed.FLAG_LAG, cpu=1)
    with (
        late,
        mock.patch.object(signals, "_state", signals._State()),
        pytest.raises(SystemExit) as stop,
    ):
        trainer = plain_trainer(max_steps=9, callbacks=[spy, last, SaveOnSignal(last)])
        trainer.fit(
            SimCLR(tiny_encoder()), UnlabeledDataModule(photos, image_size=8, batch_size=12)
        )
    return saved, stop.value.step


def training_facts(photos, five_tests):
    data = LatentClassDataModule(photos, image_size=8, batch_size=12, workers=0)
    batch = next(iter(data.train_dataloader()))
    probe = LinearProbe(tiny_encoder(), 2)
    labeled = LabeledDataModule(five_tests, image_size=8, batch_size=2)
    trainer = plain_trainer(max_epochs=3)
    trainer.fit(probe, labeled)
    scores = trainer.test(probe, labeled, verbose=False)[0]
    return {
        "simclr": train(SimCLR, photos),
        "chunked": train(SimCLR, photos, chunk_size=5),
        "in_batch": train(LatentClass, photos, block_size=2),
        "explicit": train(LatentClass, photos, negatives=2),
        "watched": train_with_batchnorm(photos, [Monitor(1)]),
        "unwatched": train_with_batchnorm(photos, []),
        "late": late_saves(photos, five_tests.parent / "late.ckpt"),
        "views": data.on_after_batch_transfer(batch, 0).views,
        "rows": batch.rows,
        "keys": batch.keys,
        "probe": (scores, probe.test_features.rows, probe.head.state_dict()),
    }


@pytest.fixture(scope="module")
def results(photos, tmp_path_factory):
    """Facts by number of ranks, then by rank. Starting processes is slow, so each does much."""
    five_tests = tmp_path_factory.mktemp("five")
    write_classes(five_tests / "train", {"a": 9, "b": 8})
    write_classes(five_tests / "test", {"a": 3, "b": 1}, seed=1)
    write_classes(five_tests / "test", {"b/red": 1}, seed=2)  # coloured like class a

    def everything():
        return loss_facts() | training_facts(photos, five_tests)

    return {1: [everything()], 2: on_ranks(everything, 2), 3: on_ranks(loss_facts, 3)}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_equal_one_process(results, ranks, loss):
    for facts in results[ranks]:
        expected = results[1][0]["gradients"][loss]
        for kind in ("gradients", "tiled"):
            torch.testing.assert_close(facts[kind][loss], expected, rtol=0, atol=1e-12)


def test_a_gather_that_does_not_sum_gradients_is_caught(results):
    expected = results[1][0]["gradients"]["nt_xent"]
    assert (results[2][0]["mutant"] - expected).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_losses_have_their_closed_forms(results, ranks):
    facts, rivals = results[ranks][0], 2 * GLOBAL_BATCH - 2
    assert facts["orthogonal"] == pytest.approx(math.log(1 + rivals * math.exp(-2)), rel=1e-6)
    assert facts["constant"] == pytest.approx(math.log(rivals + 1), rel=1e-6)


@pytest.mark.parametrize("case", ["simclr", "chunked", "in_batch", "explicit"])
def test_two_ranks_train_and_log_what_one_does(results, case):
    (weights, rows), (expected_weights, expected_rows) = results[2][0][case], results[1][0][case]
    torch.testing.assert_close(weights, expected_weights, rtol=1e-4, atol=1e-5)
    assert not same_weights(weights, SimCLR(tiny_encoder(norm=False), output_dim=None).state_dict())
    assert [row["step"] for row in rows] == [0, 1, 2, 2, 3, 4, 4]
    for row, expected in zip(rows, expected_rows, strict=True):
        for name in (name for name in row if not name.startswith(TIMED)):
            assert row[name] == pytest.approx(
                expected[name], abs=2e-3 if "shot" in name else 1e-4
            ), name
    assert results[2][1][case][1] == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_monitoring_does_not_change_training(results, ranks):
    for facts in results[ranks]:
        assert same_weights(facts["watched"], facts["unwatched"])


def test_ranks_draw_different_shares_of_the_same_global_batch(results):
    first, second = results[2]
    assert not torch.isin(first["keys"], second["keys"]).any()
    assert not torch.equal(first["rows"], second["rows"])
    joined = torch.cat([first["views"], second["views"]], dim=1)
    torch.testing.assert_close(joined, results[1][0]["views"])


def test_five_test_images_on_two_ranks_count_once_each(results):
    _, rows, head = results[1][0]["probe"]
    assert len(rows) == 5
    for scores, rank_rows, rank_head in (facts["probe"] for facts in results[2]):
        assert scores["probe/top1"] == pytest.approx(4 / 5)
        assert torch.equal(rank_rows, rows)
        assert same_weights(rank_head, results[2][0]["probe"][2])
        torch.testing.assert_close(rank_head, head, rtol=1e-2, atol=1e-2)


def test_late_flags_save_once_and_stop_every_rank_at_the_same_step(results):
    assert results[1][0]["late"] == ([1, 4], 4)
    assert [facts["late"] for facts in results[2]] == [([2, 5], 5)] * 2
