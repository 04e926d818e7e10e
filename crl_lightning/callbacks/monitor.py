"""Health, scores, bounds and a verdict, from step 0."""

from typing import Any

import pytorch_lightning as pl

from crl_lightning.callbacks.common import pretraining_data
from crl_lightning.callbacks.judging import Judging, Listener, check_interval
from crl_lightning.errors import UserError
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.representation import Representation
from crl_lightning.evaluation.verdict import Judge
from crl_lightning.evaluation.watch import Check, Watch, method_setting
from crl_lightning.protocols import implements


class Monitor(Judging):
    """Logs `monitor/...` before training, at intervals and at the end, on fixed samples.

    It draws no global random numbers, so training is the same without it. `verdict` is the latest
    one, and a bad one raises a W&B alert. Without labels it measures health alone.

    Args:
        every_n_steps: The interval; by default from `check_interval`.
        listener: Called on rank 0 with each verdict, and its check unless training diverged.
        warm: Whether the encoder starts trained, so that verdicts do not call it untrained.
    """

    def __init__(
        self, every_n_steps: int | None = None, listener: Listener | None = None, warm: bool = False
    ) -> None:
        super().__init__(every_n_steps, listener)
        self.judge = Judge(warm)
        self.check: Check | None = None
        self._watch: Watch | None = None
        self._usual_interval: int | None = None  # kept, since a plateau is counted in checks

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "judge": self.judge.state_dict(),
            "interval": self._usual_interval,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._usual_interval = state_dict.get("interval")
        if state_dict.get("verdict"):
            self.judge.load_state_dict(state_dict["judge"])

    def begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data, form = pretraining_data(trainer, self), _method(pl_module).encoder.form
        if trainer.global_step == 0:
            self.judge, self.verdict = Judge(self.judge.warm), None
        device = Device.of(trainer, data.workers)
        self._watch = watch = Watch(
            data.corpus, form, data.positives(), device, self.judge.cross_validated
        )
        if trainer.global_step == 0 or self._usual_interval is None:
            gpus = trainer.world_size * (pl_module.device.type != "cpu")
            self._usual_interval = check_interval(
                watch.volume, watch.scored, data.volume_per_step, gpus
            )
        self.interval = self.every_n_steps or self._usual_interval
        self.check = None
        if trainer.global_step == 0:
            self.look(trainer, pl_module, finished=False)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._watch = None

    def look(self, trainer: pl.Trainer, pl_module: pl.LightningModule, finished: bool) -> None:
        step, method = trainer.global_step, _method(pl_module)
        if self._watch is None or (self.check is not None and self.check.step == step):
            return
        contrast = method.contrast(pretraining_data(trainer, self).batch_size, trainer.world_size)
        setting = method_setting(method, contrast)
        self.check = check = self._watch.check(step, method.encoder, method, setting)
        verdict = self.judge.verdict(check, method.warmup_steps, finished)
        self.publish(trainer, check.scores, verdict, check)


def _method(module: pl.LightningModule) -> Representation:
    if not implements(module, Representation):
        raise UserError("Monitor needs a Method, or a module that is a Representation.")
    return module
