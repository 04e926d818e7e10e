"""The base class of the callbacks that evaluate at intervals and publish a verdict."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl

from crl_lightning.callbacks.common import log_metrics, log_verdict
from crl_lightning.devices import Stopwatch
from crl_lightning.errors import Diverged
from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.verdict import Verdict

Listener = Callable[[Verdict, Evaluation | None], None]
_TRAINING_PER_EVALUATION = 20
_FEWEST_STEPS = 50  # with very large batches, an evaluation's fixed costs outweigh its images
_SCORING_VOLUME = 32**2
_FORWARD_SHARE = 0.5
_GPU_SPEEDUP = 16  # an estimate, in pixels a second, for the usual encoder of each device


def evaluation_interval(encoded: int, scored: int, per_step: int, gpus: int = 0) -> int:
    """Return a number of steps that is at least twenty times the work of one evaluation.

    `encoded` and `per_step` count pixels or tokens. Encoding one is counted as half of training on
    one, and scoring an example as training on 1,024 on a CPU. The probe and the bounds take as long
    with any number of `gpus`, while training gets faster with each.
    """
    work = _FORWARD_SHARE * encoded + scored * _SCORING_VOLUME * max(1, _GPU_SPEEDUP * gpus)
    return max(_FEWEST_STEPS, math.ceil(_TRAINING_PER_EVALUATION * work / per_step))


class EvaluationCallback(pl.Callback):
    """Calls a subclass's `evaluate` every `interval` steps, and at the end of training."""

    def __init__(self, every_n_steps: int | None, listener: Listener | None) -> None:
        self.every_n_steps, self.listener, self.interval = every_n_steps, listener, 1
        self.healthy_step: int | None = None  # the step of the latest good verdict
        self.latest: dict[str, float] = {}
        self.verdict: Verdict | None = None
        self.checking = Stopwatch()

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Load what `evaluate` needs and set `interval`, as training starts."""
        raise NotImplementedError

    def evaluate(self, trainer: pl.Trainer, pl_module: pl.LightningModule, finished: bool) -> None:
        """Evaluate the module, unless that has been done at this step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        verdict = self.verdict and self.verdict._asdict()
        return {"latest": self.latest, "verdict": verdict, "healthy_step": self.healthy_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest, self.healthy_step = state_dict["latest"], state_dict.get("healthy_step")
        if state_dict.get("verdict"):
            self.verdict = Verdict(**state_dict["verdict"])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self.checking.timing(trainer.strategy.root_device):
            self.prepare(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        remaining = trainer.estimated_stepping_batches - trainer.global_step
        if remaining == 0 or (
            trainer.global_step % self.interval == 0 and remaining >= self.interval
        ):
            with self.checking.timing(trainer.strategy.root_device):
                self.evaluate(trainer, pl_module, finished=remaining == 0)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self.checking.timing(trainer.strategy.root_device):
            self.evaluate(trainer, pl_module, finished=True)  # in case training was stopped early

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, Diverged):
            self._announce(trainer, Verdict.of_divergence(exception, trainer.global_step), None)

    def publish(
        self,
        trainer: pl.Trainer,
        scores: Mapping[str, float],
        verdict: Verdict,
        evaluation: Evaluation | None = None,
    ) -> None:
        """Log `scores` under `monitor/`, and give every process the verdict of rank 0."""
        # Near a threshold, processes could round differently, yet all must stop or all go on.
        verdict = trainer.strategy.broadcast(verdict)
        self.latest = {f"monitor/{k}": v for k, v in {**scores, **verdict.scores}.items()}
        log_metrics(trainer, self.latest)
        self._announce(trainer, verdict, evaluation)

    def _announce(
        self, trainer: pl.Trainer, verdict: Verdict, evaluation: Evaluation | None
    ) -> None:
        if trainer.is_global_zero:
            log_verdict(trainer.loggers, verdict, self.verdict)
            if self.listener is not None:
                self.listener(verdict, evaluation)
        self.verdict = verdict
        if not verdict.bad:
            self.healthy_step = verdict.step
