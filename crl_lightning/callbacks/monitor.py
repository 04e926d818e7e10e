"""Health, scores, bounds and a verdict, from step 0."""

import math
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from crl_lightning.callbacks.common import log_metrics, log_verdict, pretraining_data
from crl_lightning.errors import Diverged, UserError
from crl_lightning.evaluation.representation import Representation
from crl_lightning.evaluation.verdict import Judge, Verdict
from crl_lightning.evaluation.watch import Check, Device, Watch, method_setting

TRAINING_PER_CHECK = 20
_FEWEST_STEPS = 50  # with very large batches, a check's fixed costs outweigh its images
_SCORING_PIXELS = 32**2
_FORWARD_SHARE = 0.5


def check_interval(encoded: int, scored: int, image_size: int, views_per_step: int) -> int:
    """Steps that are at least `TRAINING_PER_CHECK` times the work of a check.

    Encoding an image is counted as half of training on one view, and scoring it as training on a
    view of 32 pixels.
    """
    work = _FORWARD_SHARE * encoded + scored * _SCORING_PIXELS / image_size**2
    return max(_FEWEST_STEPS, math.ceil(TRAINING_PER_CHECK * work / views_per_step))


class Monitor(pl.Callback):
    """Logs `monitor/...` before training, at intervals and at the end, on fixed samples.

    It draws no global random numbers, so training is the same without it. `verdict` is the latest
    one, and a bad one raises a W&B alert. Without labels it measures health alone.

    Args:
        every_n_steps: The interval; by default from `check_interval`.
        listener: Called on rank 0 with each verdict, and its check unless training diverged.
        warm: Whether the encoder starts trained, so that verdicts do not call it untrained.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        listener: Callable[[Verdict, Check | None], None] | None = None,
        warm: bool = False,
    ) -> None:
        self.every_n_steps, self.listener = every_n_steps, listener
        self.judge = Judge(warm)
        self.healthy_step: int | None = None  # of the latest check that found nothing wrong
        self.latest: dict[str, float] = {}
        self.verdict: Verdict | None = None
        self.check: Check | None = None
        self._watch: Watch | None = None
        self._interval = 1

    def state_dict(self) -> dict[str, Any]:
        verdict = self.verdict and self.verdict._asdict()
        state = {"latest": self.latest, "judge": self.judge.state_dict(), "verdict": verdict}
        return state | {"healthy_step": self.healthy_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest, self.healthy_step = state_dict["latest"], state_dict.get("healthy_step")
        if state_dict.get("verdict"):
            self.judge.load_state_dict(state_dict["judge"])
            self.verdict = Verdict(**state_dict["verdict"])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data, size = pretraining_data(trainer, self), _method(pl_module).encoder.image_size
        device = Device(pl_module.device, trainer.precision_plugin.forward_context, data.workers)
        self._watch = watch = Watch(data.corpus, size, data.positives(), device)
        self._interval = self.every_n_steps or check_interval(
            watch.encoded, watch.scored, size, data.views_per_step
        )
        self.check = None
        if trainer.global_step == 0:
            self.judge, self.verdict = Judge(self.judge.warm), None
            self._check(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        remaining = trainer.estimated_stepping_batches - trainer.global_step
        if remaining == 0 or (
            trainer.global_step % self._interval == 0 and remaining >= self._interval
        ):
            self._check(trainer, pl_module, finished=remaining == 0)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check(trainer, pl_module, finished=True)  # in case training was stopped early
        self._watch = None

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, Diverged):
            self._announce(trainer, Verdict.of_divergence(exception, trainer.global_step), None)

    def _check(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, finished: bool = False
    ) -> None:
        step, method = trainer.global_step, _method(pl_module)
        if self._watch is None or (self.check is not None and self.check.step == step):
            return
        contrast = method.contrast(pretraining_data(trainer, self).batch_size, trainer.world_size)
        setting = method_setting(method, contrast)
        self.check = check = self._watch.check(step, method.encoder, method, setting)
        # Rounding could part the ranks at a threshold, and they must all stop or all go on.
        verdict = trainer.strategy.broadcast(
            self.judge.verdict(check, method.warmup_steps, finished)
        )
        self.latest = {f"monitor/{k}": v for k, v in (check.scores | verdict.scores).items()}
        log_metrics(trainer, self.latest)
        self._announce(trainer, verdict, check)

    def _announce(self, trainer: pl.Trainer, verdict: Verdict, check: Check | None) -> None:
        if trainer.is_global_zero:
            log_verdict(trainer.loggers, verdict, self.verdict)
            if self.listener is not None:
                self.listener(verdict, check)
        self.verdict = verdict
        if not verdict.bad:
            self.healthy_step = verdict.step


def _method(module: pl.LightningModule) -> Representation:
    if not isinstance(module, Representation):
        raise UserError("Monitor needs a Method, or a module that is a Representation.")
    return module
