"""Saving and resuming under a user's own Trainer."""

import errno
import os
import random
import resource
import signal

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.callbacks import (
    AtomicCheckpointIO,
    LastCheckpoint,
    SaveOnSignal,
    SeedEachStep,
    TrainingLog,
    checkpoint,
)
from crl_lightning.callbacks.history import History, spaced
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.errors import Diverged
from crl_lightning.methods import SimCLR
from crl_lightning.optim import OptimizerConfig
from tests.support import Recorder, plain_trainer, same_weights, tiny_encoder


class Traced(SimCLR):
    """Notes each batch's rate and random numbers, and is sent SIGTERM in the batches `stops`."""

    def __init__(self, trace, stops=()):
        super().__init__(tiny_encoder(dropout=0.3))
        self.trace, self.stops = trace, stops

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.rows = getattr(batch, "rows", None)
        return batch

    def compute_loss(self, views):
        rate = self.optimizers().param_groups[0]["lr"]
        self.trace.append((self.rows.tolist(), rate, random.random(), np.random.random()))
        if len(self.trace) in self.stops:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().compute_loss(views)

    def validation_step(self, batch):
        self.log("sparse", 1.0, batch_size=1)


class Validated(UnlabeledDataModule):
    def val_dataloader(self):
        return [torch.zeros(1)]

    def on_after_batch_transfer(self, batch, index):
        return batch if torch.is_tensor(batch) else super().on_after_batch_transfer(batch, index)


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (2, {"max_epochs": 4}),
        (0, {"max_steps": 24}),
        (0, {"max_epochs": 4, "accumulate_grad_batches": 2, "check_val_every_n_epoch": 3}),
    ],
)
def test_resuming_anywhere_gives_the_same_samples_rates_and_weights(
    photos, tmp_path, workers, options
):
    def fit(path, trace, stops=()):
        last = LastCheckpoint(path)
        callbacks = [SeedEachStep(), last, SaveOnSignal(last)]
        trainer = plain_trainer(callbacks=callbacks, num_sanity_val_steps=0, **options)
        method, data = (
            Traced(trace, stops),
            Validated(photos, image_size=8, batch_size=12, workers=workers),
        )
        trainer.fit(method, data, ckpt_path=path if path.exists() else None)
        return method.state_dict()

    straight, resumed, stops = [], [], (3, 6, 7, 12, 18, 21)  # an epoch has six batches
    expected = fit(tmp_path / "a", straight)
    for _ in stops:
        with pytest.raises(SystemExit, match="143"):
            fit(tmp_path / "b", resumed, stops)
    assert same_weights(fit(tmp_path / "b", resumed), expected)
    assert resumed == straight
    epochs = np.array([rows for rows, *_ in resumed]).reshape(4, 72)
    assert [len(set(epoch)) for epoch in epochs] == [72] * 4
    assert len({batch[2] for batch in resumed}) == 24


def fit(photos, callbacks, method=None, **options):
    data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
    options |= {"plugins": AtomicCheckpointIO(), "logger": Recorder(), "log_every_n_steps": 0}
    trainer = plain_trainer(callbacks=callbacks, **options)
    trainer.fit(method or SimCLR(tiny_encoder()), data)
    return trainer


def test_the_callers_random_streams_and_handlers_are_given_back(photos, tmp_path):
    last = LastCheckpoint(tmp_path / "a")
    before = random.getstate(), signal.getsignal(signal.SIGINT)
    fit(photos, [SeedEachStep(), last, SaveOnSignal(last)], max_steps=2)
    assert (random.getstate(), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "seconds_a_save", "steps"),
    [
        ({}, 0, [1, 6, 11, 12, 14]),  # five minutes are five steps, and an epoch is six
        ({}, 2, [1, 10, 14]),
        ({"every_seconds": 200}, 2, [1, 5, 9, 13, 14]),
    ],
)
def test_saves_go_by_time_and_by_epoch_as_their_cost_allows(
    photos, tmp_path, monkeypatch, options, seconds_a_save, steps
):
    clock, saved = [0.0], []

    def tick(*_):
        clock[0] += 60

    def note(trainer, *_):
        saved.append(trainer.global_step)
        clock[0] += seconds_a_save

    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    timer = pl.callbacks.LambdaCallback(on_train_batch_start=tick, on_save_checkpoint=note)
    fit(photos, [timer, LastCheckpoint(tmp_path / "a", **options)], max_steps=14)
    assert saved == steps


@given(end=st.integers(20, 400), count=st.integers(1, 5))
def test_milestones_stay_spread_over_the_whole_run(end, count):
    kept = []
    for step in range(1, end):
        kept = spaced([*kept, step], count, step + 1)
    assert len(kept) == count
    assert count == 1 or np.diff([0, *kept, end]).max() <= 2.1 * end / (count + 1)


def test_without_links_the_latest_file_is_still_kept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "last.ckpt").write_text("seven")
    history = History(tmp_path / "last.ckpt")
    history.keep(7)
    (history.folder / "step-mine.ckpt").touch()
    history.thin(9, 0, None)
    assert {step: path.read_text() for step, path in history.files().items()} == {7: "seven"}
    assert (history.folder / "step-mine.ckpt").exists()


def test_an_optimiser_that_is_not_finite_is_not_saved(photos, tmp_path):
    def spoil(trainer, *_):
        next(iter(trainer.optimizers[0].state.values()))["exp_avg_sq"].fill_(torch.inf)

    callbacks = [
        pl.callbacks.LambdaCallback(on_train_batch_end=spoil),
        LastCheckpoint(tmp_path / "a"),
    ]
    with pytest.raises(Diverged, match="optimiser's state"):
        fit(photos, callbacks, max_steps=2)
    assert not (tmp_path / "a").exists()


def test_a_write_that_the_system_refuses_half_way_names_the_cause(tmp_path):
    AtomicCheckpointIO().save_checkpoint({"step": 1}, tmp_path / "a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            AtomicCheckpointIO().save_checkpoint({"a": torch.zeros(10**5)}, tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


def test_the_logged_norm_is_that_before_clipping_and_the_step_is_clipped(photos):
    def move(clip_norm):
        optimizer = OptimizerConfig("sgd", 1, "none", weight_decay=0, warmup=0, clip_norm=clip_norm)
        method = SimCLR(tiny_encoder(), optimizer)
        before = torch.nn.utils.parameters_to_vector(method.parameters()).detach()
        (row,) = fit(photos, [TrainingLog()], method, max_steps=1).logger.rows
        after = torch.nn.utils.parameters_to_vector(method.parameters()).detach()
        return row["train/grad_norm"], float((after - before).norm())

    norm, moved = move(None)
    assert norm == pytest.approx(moved, rel=1e-4)
    assert move(norm / 4) == pytest.approx((norm, norm / 4), rel=1e-4)
