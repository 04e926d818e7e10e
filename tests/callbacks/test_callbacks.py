import errno

import pytest
import pytorch_lightning as pl
import torch

from crl_lightning.callbacks import (
    AtomicCheckpointIO,
    LastCheckpoint,
    Monitor,
    Progress,
    TrainingLog,
)
from crl_lightning.callbacks.evaluating import evaluation_interval
from crl_lightning.data import UnlabeledDataModule, load_corpus
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import UserError
from crl_lightning.methods import SimCLR
from crl_lightning.networks import ImageSpec, to_float
from crl_lightning.theory import binary_bounds
from tests.support import Recorder, plain_trainer, same_weights, tiny_encoder


class Scripted(SimCLR):
    """Its loss at each step is given."""

    def __init__(self, losses):
        super().__init__(tiny_encoder())
        self.losses = losses

    def compute_loss(self, views):
        real = super().compute_loss(views)
        return real - real.detach() + self.losses[self.global_step]


def fit(method, photos, callbacks, **options):
    options = {
        "logger": Recorder(),
        "log_every_n_steps": 0,
        "plugins": AtomicCheckpointIO(),
    } | options
    trainer = plain_trainer(callbacks=callbacks, **options)
    trainer.fit(
        method, UnlabeledDataModule(photos, image_size=8, batch_size=36)
    )  # 2 steps an epoch
    return trainer


def test_the_monitor_logs_scores_and_bounds_from_step_zero_to_the_last(photos):
    method = SimCLR(tiny_encoder(), temperature=0.3)
    rows = fit(method, photos, [Monitor(3)], max_steps=10).logger.rows
    assert [row["step"] for row in rows] == [0, 3, 6, 10]
    for name in ("knn/top1", "probe/top1", "fewshot/1", "fewshot/5"):
        assert all(0.5 < row[f"monitor/{name}"] <= 1 for row in rows)

    corpus = load_corpus(photos)
    (batch,) = scoring_loader(corpus.labeled, corpus.rows(Role.MONITOR), ImageSpec(8), "cpu")
    embeddings = method.eval().head(method.encoder(to_float(batch.inputs)))
    expected = binary_bounds(
        torch.nn.functional.normalize(embeddings), batch.labels, 0.3, blocks=[]
    )
    assert expected["L_un_1_se"] == 0
    assert {name: rows[-1][f"monitor/bound/{name}"] for name in expected} == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("images", "size", "views"), [(72, 8, 72), (3000, 32, 64), (3000, 224, 8192)]
)
def test_training_between_checks_is_twenty_times_a_checks_images(images, size, views):
    assert evaluation_interval(images * size**2, images, views * size**2) * views >= 20 * images


def test_short_epochs_do_not_bring_more_checks(photos):
    rows = fit(SimCLR(tiny_encoder()), photos, [Monitor()], max_epochs=15).logger.rows
    assert [row["step"] for row in rows] == [0, 30]


def test_the_logged_loss_is_the_mean_since_the_last_row(photos):
    rows = fit(Scripted([9, 1, 2, 3, 5]), photos, [TrainingLog(3)], max_steps=5).logger.rows
    assert [(row["step"], row["train/loss"]) for row in rows] == [(1, 9), (3, 1.5), (5, 4)]


def test_a_non_finite_loss_between_rows_stops_training(photos):
    with pytest.raises(UserError, match=r"loss is not finite by step 4. Lower"):
        fit(Scripted([1, float("inf"), 1, 1, 1]), photos, [TrainingLog(4)], max_steps=5)


def test_the_last_checkpoint_is_the_latest_though_the_loss_only_worsens(photos, tmp_path):
    method = Scripted([*range(7)])
    fit(method, photos, [LastCheckpoint(tmp_path / "last.ckpt")], max_steps=7)
    checkpoint = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 7
    assert same_weights(checkpoint["state_dict"], method.state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]


def test_weights_that_are_not_finite_never_replace_a_checkpoint(photos, tmp_path):
    def spoil(trainer, method, *_):
        if trainer.global_step == 4:
            method.head[0].weight.data.fill_(torch.nan)

    callbacks = [
        pl.callbacks.LambdaCallback(on_train_batch_end=spoil),
        LastCheckpoint(tmp_path / "a"),
    ]
    with pytest.raises(UserError, match="weights are not finite"):
        fit(SimCLR(tiny_encoder()), photos, callbacks, max_steps=4)
    assert torch.load(tmp_path / "a", weights_only=True)["global_step"] < 4


def test_a_write_that_fails_half_way_raises_and_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    AtomicCheckpointIO().save_checkpoint({"step": 1}, tmp_path / "last.ckpt")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        AtomicCheckpointIO().save_checkpoint({"step": 2}, tmp_path / "last.ckpt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_the_rate_and_the_time_left(photos, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    fit(SimCLR(tiny_encoder()), photos, [TrainingLog(), Progress()], max_steps=3)
    shown = capsys.readouterr().err
    assert "step 3/3" in shown
    assert "examples/s  0:00:00 left" in shown
    assert ("━" in shown) == terminal
