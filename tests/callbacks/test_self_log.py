"""What a method or a callback gives to `self.log` reaches the loggers through `TrainingLog`."""

import os
import signal

import pytest
import pytorch_lightning as pl

import crl_lightning as crl
from crl_lightning import callbacks
from crl_lightning.data import RegularizedDataModule, UnlabeledDataModule, load_corpus
from crl_lightning.methods import Regularized, SimCLR
from crl_lightning.reporting import MetricsCSV
from tests.support import QUICK, Recorder, plain_trainer, read_metrics, tiny_encoder


class Logging(SimCLR):
    """Logs the number of the step that is being taken."""

    def compute_loss(self, views):
        step = self.global_step + 1.0
        self.log("during", step, on_step=True, on_epoch=True)
        if step == 6:
            self.log("once", step)
        return super().compute_loss(views)

    def on_train_batch_end(self, *_):
        self.log("after", float(self.global_step))


class Late(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        self.log("late", float(trainer.global_step))


def column(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def test_step_values_join_the_rows_and_epochs_get_their_own(photos):
    watching = [callbacks.TrainingLog(4), Late()]
    trainer = plain_trainer(max_steps=9, logger=Recorder(), callbacks=watching, log_every_n_steps=2)
    trainer.fit(Logging(tiny_encoder()), UnlabeledDataModule(photos, image_size=8, batch_size=12))
    rows = trainer.logger.rows
    for name in ("during_step", "after", "late"):
        assert column(rows, name) == [(1, 1), (4, 4), (8, 8), (9, 9)]
    assert all(("train/loss" in row) == ("during_step" in row) == ("after" in row) for row in rows)
    assert column(rows, "once") == [(8, 6)]
    assert column(rows, "during_epoch") == [(6, 3.5), (9, 8)]
    assert trainer.callback_metrics["after"] == 9


def test_a_regulariser_logs_its_training_steps(photos):
    method, sizes = Logging(tiny_encoder()), {"batch_size": 12, "unlabeled_batch_size": 12}
    data = RegularizedDataModule(load_corpus(photos), method.datamodule, image_size=8, **sizes)
    watching = [callbacks.TrainingLog(), callbacks.ClassifierMonitor()]
    trainer = plain_trainer(max_steps=3, logger=Recorder(), callbacks=watching)
    trainer.fit(Regularized(method, 3), data)
    rows = trainer.logger.rows
    assert column(rows, "during_step") == column(rows, "after") == [(1, 1), (3, 3)]
    assert column(rows, "during_epoch") == [(3, 2)]


def test_step_values_and_lightnings_learning_rates_resume_exactly(photos, tmp_path):
    def fit(folder, start=None, stop=None):
        def interrupt(trainer, *_):
            if trainer.global_step + 1 == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        folder.mkdir(exist_ok=True)
        last = callbacks.LastCheckpoint(folder / "last.ckpt")
        watching = [callbacks.TrainingLog(4), Late(), pl.callbacks.LearningRateMonitor()]
        watching += [pl.callbacks.LambdaCallback(on_before_backward=interrupt)]
        watching += [last, callbacks.SaveOnSignal(last)]
        logger = MetricsCSV(folder / "metrics.csv", start)
        trainer = plain_trainer(
            max_steps=12, logger=logger, callbacks=watching, log_every_n_steps=4
        )
        data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
        trainer.fit(Logging(tiny_encoder()), data, ckpt_path=start and last.path)
        return read_metrics(folder)

    for start, stop in ((None, 2), (2, 4), (4, 6), (6, 7)):
        with pytest.raises(SystemExit):
            fit(tmp_path / "a", start, stop)
    resumed, straight = fit(tmp_path / "a", 7), fit(tmp_path / "b")
    for name in ("during_step", "after", "once", "late", "lr-AdamW/pg1"):
        assert column(resumed, name) == column(straight, name) != []
    # Lightning logs a learning rate before its step is taken, and `TrainingLog` after.
    rates = [(step + 1, rate) for step, rate in column(resumed, "lr-AdamW/pg1")]
    assert rates == column(resumed, "train/lr")[1:]


def test_a_short_command_writes_them_to_its_metrics(photos, tmp_path, monkeypatch, brisk):
    (tmp_path / "counting.py").write_text(
        "from crl_lightning.methods import SimCLR\n"
        "class Counting(SimCLR):\n"
        "    def training_step(self, batch, batch_idx):\n"
        "        self.log('index', float(batch_idx), on_epoch=True)\n"
        "        return super().training_step(batch, batch_idx)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    small = {"image_size": 8, "batch_size": 12, "max_steps": 3, **QUICK}
    crl.pretrain(data=photos, method="counting.Counting", out=tmp_path / "a", **small)
    rows = read_metrics(tmp_path / "a")
    assert column(rows, "index_step") == [(1, 0), (3, 2)]
    assert column(rows, "index_epoch") == [(3, 1)]
