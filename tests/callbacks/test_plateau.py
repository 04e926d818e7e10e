import itertools

import pytest
import torch

from crl_lightning.callbacks import LastCheckpoint, Monitor, StopOnPlateau, TrainingLog
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.methods import SimCLR
from crl_lightning.optim import OptimizerConfig
from tests.support import Recorder, plain_trainer, same_weights, tiny_encoder


class Told(Monitor):
    """Says "plateaued" at the given steps, and "learning" at the other even ones."""

    def __init__(self, plateaus, fail_at=None):
        super().__init__()
        self.plateaus, self.fail_at = plateaus, fail_at

    def evaluate(self, trainer, *_, **__):
        pass

    def on_train_batch_end(self, trainer, *_):
        step = trainer.global_step
        if step == self.fail_at:
            raise RuntimeError("pre-empted")
        if step % 2 == 0:
            self.verdict = Verdict(
                step, "plateaued" if step in self.plateaus else "learning", "", ""
            )

    def state_dict(self):
        return {}


def fit(photos, monitor, *more, resume=None):
    method, logger = SimCLR(tiny_encoder(), OptimizerConfig(warmup=0)), Recorder()
    callbacks = [TrainingLog(1), monitor, StopOnPlateau(monitor, anneal=0.5), *more]
    trainer = plain_trainer(max_steps=40, callbacks=callbacks, logger=logger, log_every_n_steps=0)
    trainer.fit(method, UnlabeledDataModule(photos, image_size=8, batch_size=36), ckpt_path=resume)
    return method, [row["train/lr"] for row in logger.rows]


def test_three_plateaus_in_a_row_anneal_the_rate_and_then_stop(photos):
    _, unstopped = fit(photos, Told({2, 4, 8, 10}))
    _, rates = fit(photos, Told({2, 4, 8, 10, 12}))
    assert (len(unstopped), len(rates)) == (40, 18)
    assert rates[:12] == unstopped[:12]
    falls = [a - b for a, b in itertools.pairwise([unstopped[12], *rates[12:], 0])]
    assert falls == pytest.approx([unstopped[12] / 7] * 7)


def test_a_run_that_is_resumed_while_annealing_ends_as_it_would_have(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("crl_lightning.callbacks.checkpoint._TRAINING_PER_SAVE", 0)
    straight, rates = fit(photos, Told({8, 10, 12}))
    with pytest.raises(RuntimeError, match="pre-empted"):
        fit(photos, Told({8, 10, 12}, fail_at=15), LastCheckpoint(tmp_path / "last.ckpt"))
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 14
    resumed, last_rates = fit(photos, Told(set()), resume=tmp_path / "last.ckpt")
    assert last_rates == rates[14:]
    assert same_weights(resumed.state_dict(), straight.state_dict())
