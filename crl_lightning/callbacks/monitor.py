"""Evaluating a pretraining as it runs: health, scores, bounds and a verdict."""

from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl

from crl_lightning.callbacks.evaluating import EvaluationCallback, Listener, evaluation_interval
from crl_lightning.data.modules.pretraining import attached_data, global_batch_size
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.evaluator import (
    FIT_IMAGES,
    SCORED_IMAGES,
    Evaluation,
    Evaluator,
    method_setting,
)
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.loaders import LoaderEvaluator
from crl_lightning.evaluation.representation import Representation
from crl_lightning.evaluation.verdict_rules import VerdictRules
from crl_lightning.optim import REFERENCE_BATCH_SIZE
from crl_lightning.protocols import implements


class Monitor(EvaluationCallback):
    """Logs `monitor/...` before training, at intervals and at the end, on fixed samples.

    It draws no global random numbers, so training is the same without it. `verdict` is the latest
    one, and a bad one raises a W&B alert. Without labels it measures health alone.

    Args:
        every_n_steps: The interval; by default one at which evaluating takes 5% of the time.
        listener: Called on rank 0 with each verdict, and with its scores unless training diverged.
        warm: Whether the encoder starts with pretrained weights, so is not called untrained.
        train_loader: Your own (images, labels) to fit classifiers on, in place of the DataModule's.
        val_loader: Your own (images, labels) to score them on. Do not give the test set.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        listener: Listener | None = None,
        warm: bool = False,
        *,
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(every_n_steps, listener)
        require(
            (train_loader is None) == (val_loader is None),
            "Give Monitor both a train_loader and a val_loader, or neither.",
        )
        self.train_loader, self.val_loader = train_loader, val_loader
        self.judge = VerdictRules(warm)
        self.evaluation: Evaluation | None = None
        self._evaluator: Evaluator | LoaderEvaluator | None = None
        self._usual_interval: int | None = None  # saved, since a plateau is counted in evaluations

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

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data, encoder = attached_data(trainer), _method(pl_module).encoder
        if trainer.global_step == 0:
            self.judge, self.verdict = VerdictRules(self.judge.warm), None
        device = Device.of(trainer, data.workers if data else None)
        if self.train_loader is not None and self.val_loader is not None:
            self._evaluator = LoaderEvaluator(self.train_loader, self.val_loader, device)
            each, scored = encoder.largest_input().numel() // 3, FIT_IMAGES + SCORED_IMAGES
            work = each * scored * trainer.world_size, scored, 2 * each * _batch_size(trainer)
        elif data is not None:
            self._evaluator = evaluator = Evaluator(
                data.corpus, encoder.form, data.positives(), device, self.judge.cross_validated
            )
            work = evaluator.volume, evaluator.scored, data.volume_per_step
        else:
            raise UserError(
                "With your own training loader, give Monitor labelled images too: "
                "Monitor(train_loader=..., val_loader=...)."
            )
        if trainer.global_step == 0 or self._usual_interval is None:
            gpus = trainer.world_size * (pl_module.device.type != "cpu")
            self._usual_interval = evaluation_interval(*work, gpus)
        self.interval = self.every_n_steps or self._usual_interval
        self.evaluation = None
        if trainer.global_step == 0:
            self.evaluate(trainer, pl_module, finished=False)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._evaluator = None

    def evaluate(self, trainer: pl.Trainer, pl_module: pl.LightningModule, finished: bool) -> None:
        step, method = trainer.global_step, _method(pl_module)
        if self._evaluator is None or (
            self.evaluation is not None and self.evaluation.step == step
        ):
            return
        contrast = method.contrast(_batch_size(trainer), trainer.world_size)
        setting = method_setting(method, contrast)
        self.evaluation = evaluation = self._evaluator.evaluate(
            step, method.encoder, method, setting
        )
        verdict = self.judge.verdict(evaluation, method.warmup_steps, finished)
        self.publish(trainer, evaluation.scores, verdict, evaluation)


def _batch_size(trainer: pl.Trainer) -> int:
    return global_batch_size(trainer) or REFERENCE_BATCH_SIZE


def _method(module: pl.LightningModule) -> Representation:
    if not implements(module, Representation):
        raise UserError("Monitor needs a Method, or a module that is a Representation.")
    return module
