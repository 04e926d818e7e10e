"""A pretraining as each rank runs it: its checks and its final scores."""

import copy

import pytorch_lightning as pl

from crl_lightning.callbacks import Monitor, StopOnPlateau
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.evaluation.watch import Check, method_setting
from crl_lightning.methods import Method
from crl_lightning.reporting.tracking import log_examples
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.fitting import Fitting
from crl_lightning.workflows.output import announce
from crl_lightning.workflows.run import Encoders, Stage, starts_warm
from crl_lightning.workflows.scoring import Assessment, Training


class Pretraining(Fitting[PretrainConfig, Method]):
    """What each rank does."""

    def __call__(self) -> None:
        config, output = self.config, self.output
        with output.recording() as (loggers, findings):

            def follow(verdict: Verdict, check: Check | None) -> None:
                findings.follow(verdict, check)
                if check is not None:
                    log_examples(loggers, config.wandb, check)

            monitor = Monitor(config.monitor.every_n_steps, follow, self.warm)
            watching: list[pl.Callback] = [monitor] * config.monitor.enabled
            watching += [StopOnPlateau(monitor)] * config.monitor.stop_on_plateau
            step, logged = self.fit(loggers, monitor, watching)
            if step < self.steps and config.monitor.stop_on_plateau:
                announce({"stopped": f"on a plateau, at step {step:,} of {self.steps:,}"})
            if config.trainer.progress:
                announce({"scoring": "the trained and the untrained encoder"})
            scores, verdict, _ = self._assessment(step)(findings, monitor)
            output.finish(loggers, step, scores, logged, verdict, monitor.verdict)

    def name_healthy(self, path: str) -> None:
        announce({"healthy": f"last in {path}, which --init_from can start from"})

    @property
    def warm(self) -> bool:
        return starts_warm(self.output.stored["config"])

    def _assessment(self, step: int) -> Assessment:
        config, data, method = self.config, self.data, self.module
        untrained = copy.deepcopy(method.encoder)
        untrained.load_state_dict(self.output.stored["encoder"]["untrained"])
        setting = method_setting(method, method.contrast(data.batch_size, self.hardware.ranks))
        return Assessment(
            data.corpus,
            Encoders(method.encoder, untrained),
            Stage(step, method.warmup_steps, finished=True, warm=self.warm),
            self.hardware,
            config.certificate,
            self.outside,
            Training(method, setting, data.views, data.positives()),
            seed=config.seed,
            workers=config.trainer.workers,
            progress=config.trainer.progress,
        )
