"""The parts of a run's time, on a clock that only the test moves."""

import pytest
import pytorch_lightning as pl

from crl_lightning import devices
from crl_lightning.callbacks import LastCheckpoint, checkpoint, timing
from crl_lightning.callbacks.evaluating import EvaluationCallback
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.methods import SimCLR
from crl_lightning.reporting.speed import Setup, speed_advice
from tests.support import plain_trainer, tiny_encoder


def test_every_second_goes_to_its_part_and_a_resume_adds_to_them(photos, tmp_path, monkeypatch):
    now = [0.0]

    def taking(seconds, function=lambda *_, **__: None):
        def slow(*args, **options):
            now[0] += seconds
            return function(*args, **options)

        return slow

    clock = type("Clock", (), dict.fromkeys(["time", "monotonic", "perf_counter"], lambda: now[0]))
    for module in (devices, checkpoint, timing):
        monkeypatch.setattr(module, "time", clock)

    def fit(steps, **options):
        data, method = (
            UnlabeledDataModule(photos, image_size=8, batch_size=12),
            SimCLR(tiny_encoder()),
        )
        data.view_loader.load, data.view_loader.on_device = (
            taking(1, data.view_loader.load),
            taking(2, data.view_loader.on_device),
        )
        method.compute_loss = taking(4, method.compute_loss)
        monitor, last = (
            EvaluationCallback(None, None),
            LastCheckpoint(tmp_path / "a", every_seconds=1e9),
        )
        monitor.prepare, monitor.evaluate, monitor.interval = taking(100), taking(10), 1000
        spent = timing.TimeSpent(now[0] - 5, monitor, last)
        saving = pl.callbacks.LambdaCallback(on_save_checkpoint=taking(1000))
        plain_trainer(max_steps=steps, callbacks=[spent, monitor, saving, last]).fit(
            method, data, **options
        )
        return spent.seconds()

    first = {"start": 5, "first_step": 7, "input": 7, "views": 14, "model": 28}
    assert fit(8) == first | {"monitoring": 120, "saving": 2000}
    again = fit(10, ckpt_path=tmp_path / "a")
    assert [again[part] for part in first] == [10, 14, 8, 16, 32]


@pytest.mark.parametrize(
    ("spent", "setup", "advice"),
    [
        (
            {"input": 100},
            {"decodes": True},
            "input took 50% of training. To go faster, try --trainer.cache",
        ),
        ({"input": 100}, {}, "try more --trainer.workers"),
        ({"input": 10}, {}, "model took 91% of training. To go faster, try a smaller --encoder"),
        ({"monitoring": 30, "saving": 20}, {}, "a larger --checks"),
        ({"saving": 30}, {}, "--checkpoint.every_seconds"),
        ({"views": 50}, {}, "a smaller --views.size"),
        ({"views": 500}, {}, "--trainer.compile"),
        ({"model": 500}, {}, "or a GPU"),
        ({"model": 500}, {"on_gpu": True}, "--trainer.compile"),
        ({"model": 500}, {"on_gpu": True, "compiled": True}, "more --devices"),
        ({}, {"chunked": True}, "needs no chunks"),
    ],
)
def test_the_advice_names_the_setting_for_the_part_that_is_worth_it(spent, setup, advice):
    usual = {"input": 0, "views": 0, "monitoring": 0, "saving": 0, "model": 100}
    assert advice in speed_advice(usual | spent, Setup(*[False] * 4, "--checks")._replace(**setup))
