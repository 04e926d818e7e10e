"""The private names in `_compat` still exist, and mean what it takes them to."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from crl_lightning import _compat
from tests.support import Recorder, plain_trainer


class Counting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.log("value", batch[0], on_epoch=True)
        return self.weight * batch[0]

    def configure_optimizers(self):
        self.loader = _compat.train_loader(self.trainer)
        return torch.optim.SGD(self.parameters())


def test_only_a_fused_optimiser_unscales_in_its_step():
    for fused in (False, True):
        optimizer = torch.optim.AdamW(Counting().parameters(), fused=fused)
        assert _compat.unscales_in_its_step(optimizer) == fused


def test_the_loops_counters_and_limit(tmp_path):
    module, loader = Counting(), DataLoader(torch.arange(3.0))
    assert _compat.attached_trainer(module) is None

    def start(trainer, *_):
        _compat.set_max_steps(trainer, 4)

    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    hooks = pl.callbacks.LambdaCallback(on_train_start=start, on_train_batch_end=save)
    trainer = plain_trainer(max_steps=9, callbacks=hooks)
    trainer.fit(module, loader)
    assert _compat.attached_trainer(module) is trainer and module.loader is loader
    assert _compat.batches_begun(trainer) == trainer.global_step == 4

    checkpoint = torch.load(tmp_path / "last.ckpt")
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"]["total"]["started"] = 1
    _compat.mend_epoch_progress(checkpoint)
    assert loop["epoch_progress"]["total"]["started"] == 2

    module.automatic_optimization = False
    _compat.count_manual_step(trainer)
    assert trainer.global_step == 1


def test_logging_can_be_taken_over_and_given_back():
    trainer, steps, epochs = (
        plain_trainer(max_epochs=1, logger=Recorder(), log_every_n_steps=1),
        [],
        [],
    )

    def after_batch():
        steps.append(_compat.step_values(trainer, forget=True))
        assert _compat.step_values(trainer) == {}

    with _compat.taking_over_logging(trainer, after_batch, epochs.append):
        trainer.fit(Counting(), DataLoader(torch.tensor([1.0, 3.0])))
    assert steps == [{"value_step": 1}, {"value_step": 3}] and epochs == [{"value_epoch": 2}]
    assert trainer.logger.rows == []
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Counting(), DataLoader(torch.tensor([5.0])))
    assert [row["value_step"] for row in trainer.logger.rows if "value_step" in row] == [5]
