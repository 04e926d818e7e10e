"""A classifier's accuracy on the validation set as it trains, and a verdict."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from crl_lightning.callbacks.common import log_metrics, pretraining_data
from crl_lightning.callbacks.evaluating import EvaluationCallback, Listener, evaluation_interval
from crl_lightning.errors import UserError
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.supervised import ClassifierEvaluator, Classifying, HasRegularizer
from crl_lightning.protocols import implements


class ClassifierMonitor(EvaluationCallback):
    """Logs `monitor/finetune/top1`, or a probe's, at intervals and at the end.

    With functional regularisation, it logs `regularization/...` too.

    Args:
        every_n_steps: The interval; by default one at which evaluating takes 5% of the time.
        listener: Called on rank 0 with each verdict.
        compare: Whether verdicts compare with a linear probe of the encoder as it starts, which is
            kept as `frozen_head`. Otherwise they compare with guessing the commonest class.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        listener: Listener | None = None,
        compare: bool = False,
    ) -> None:
        super().__init__(every_n_steps, listener)
        self.compare = compare
        self.frozen_head: LinearHead | None = None
        self._frozen_hits: Tensor | None = None
        self._evaluator: ClassifierEvaluator | None = None

    def state_dict(self) -> dict[str, Any]:
        head = self.frozen_head and self.frozen_head._asdict()
        return super().state_dict() | {"frozen_head": head, "frozen_hits": self._frozen_hits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        head, self._frozen_hits = state_dict["frozen_head"], state_dict["frozen_hits"]
        self.frozen_head = head and LinearHead(**head)

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = pretraining_data(trainer, self)
        device = Device.of(trainer, data.workers)
        self._evaluator = evaluator = ClassifierEvaluator(
            data.corpus, data.form, device, self._frozen_hits
        )
        self.interval = self.every_n_steps or evaluation_interval(
            data.corpus.labeled.inputs.volume(evaluator.rows, data.form), 0, data.volume_per_step
        )
        if self.compare and trainer.global_step == 0:
            self.frozen_head = evaluator.probe_start(_classifier(pl_module).encoder)
            self._frozen_hits = evaluator.frozen
        if implements(pl_module, HasRegularizer) and trainer.global_step == 0:
            log_metrics(trainer, pl_module.standing().scores)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._evaluator = None

    def evaluate(self, trainer: pl.Trainer, pl_module: pl.LightningModule, finished: bool) -> None:
        step = trainer.global_step
        if self._evaluator is None or (self.verdict and self.verdict.step == step):
            return
        scores, verdict = self._evaluator.evaluate(_classifier(pl_module), step, finished)
        standing = pl_module.standing() if implements(pl_module, HasRegularizer) else None
        self.publish(trainer, scores, standing.amend(verdict) if standing and finished else verdict)
        if standing is not None:
            self.latest |= standing.scores
            log_metrics(trainer, standing.scores)


def _classifier(module: pl.LightningModule) -> Classifying:
    if not implements(module, Classifying):
        raise UserError("ClassifierMonitor needs a FineTune or a LinearProbe.")
    return module
