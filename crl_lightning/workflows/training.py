"""A pretraining as each rank runs it: the Trainer, its callbacks, and the final scores."""

import copy
import logging
import math
from dataclasses import dataclass

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from crl_lightning.callbacks import (
    GradientCache,
    LastCheckpoint,
    Monitor,
    Progress,
    SaveOnSignal,
    SeedEachStep,
    StopOnPlateau,
    TrainingLog,
)
from crl_lightning.data import PretrainDataModule
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import require
from crl_lightning.evaluation.watch import method_setting
from crl_lightning.methods import Method
from crl_lightning.networks.encoder import batch_norms
from crl_lightning.networks.timm_models import PREFIX as TIMM
from crl_lightning.signals import Stopped
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.hardware import COMPILE_AFTER_VIEWS, Hardware, can_compile, global_rank
from crl_lightning.workflows.output import Output, announce, write_config
from crl_lightning.workflows.run import CHECKPOINT, Encoders, Stage, outside_part, starts_warm
from crl_lightning.workflows.scoring import Assessment, Training, describe_labels

log = logging.getLogger(__name__)


@dataclass
class Pretraining:
    """What each rank does."""

    config: PretrainConfig
    hardware: Hardware
    method: Method
    data: PretrainDataModule
    output: Output

    def __post_init__(self) -> None:
        config, data = self.config, self.data
        by_epochs = None if config.epochs is None else config.epochs * data.steps_per_epoch
        self.steps = min(limit for limit in (by_epochs, config.max_steps) if limit is not None)
        views = self.steps * data.views_per_step
        data.keep(self.steps - (self.output.resume_step or 0), self.hardware.devices)
        accelerator, asked = self.hardware.accelerator, config.trainer.compile
        wanted = (
            views / self.hardware.ranks >= COMPILE_AFTER_VIEWS[accelerator]
            if asked is None
            else asked
        )
        self.compiled = wanted and can_compile(accelerator)
        if asked and not self.compiled:
            log.warning(
                "torch.compile does not work here (is there a C++ compiler?); going on without."
            )

    def facts(self) -> dict[str, str]:
        config, data, start = self.config, self.data, self.output.resume_step
        stem = f" with the {config.stem} stem" if config.stem else ""
        frozen = ", BatchNorm frozen" * bool(
            config.freeze_batchnorm and batch_norms(self.method.encoder)
        )
        length = f"{self.steps:,} steps of {data.batch_size}"
        epochs = round(self.steps / data.steps_per_epoch, 1)
        rate = f"{config.optimizer.name} at {config.optimizer.peak_rate(data.batch_size):.3g}"
        return {
            "data": f"{len(data.sampler.rows):,} of {len(data.corpus.data):,} images "
            f"in {config.data}",
            "labels": describe_labels(data.corpus),
            "model": f"{config.method['name']}, {config.encoder}{stem}, {config.image_size} px"
            + frozen,
            "views": config.views.describe(),
            "training": f"{length} ({epochs:g} epochs), {rate}"
            + (f", resuming from step {start:,}" if start else ""),
            "hardware": f"{self.hardware}, {'compiled' if self.compiled else 'not compiled'}, "
            f"{data.worker_count(self.hardware.accelerator, self.hardware.ranks)} workers, "
            f"images {data.feed.store.place}",
        }

    def __call__(self) -> None:
        config, output = self.config, self.output
        if self.compiled:
            self.data.compile()
            # On a CPU, compiling does not speed up the built-in encoders.
            if self.hardware.accelerator == "cuda" or config.trainer.compile:
                self.method.encoder.compile()
        with output.recording() as (loggers, findings):
            training = TrainingLog(config.trainer.log_every_n_steps)
            monitor = Monitor(config.monitor.every_n_steps, findings.follow, self.warm)
            checkpoint = LastCheckpoint(
                output.folder / CHECKPOINT,
                output.stored,
                config.checkpoint.every_seconds,
                config.checkpoint.milestones,
                monitor,
            )
            callbacks: list[pl.Callback] = [SeedEachStep(config.seed), training]
            callbacks += [GradientCache(config.trainer.chunk_size, self._note_chunks)]
            callbacks += [monitor] * config.monitor.enabled
            callbacks += [StopOnPlateau(monitor)] * config.monitor.stop_on_plateau
            callbacks += [checkpoint, SaveOnSignal(checkpoint)]
            callbacks += [Progress(monitor)] * config.trainer.progress
            try:
                step = self._train(callbacks, loggers, checkpoint)
            finally:
                if monitor.verdict and monitor.verdict.bad and (path := checkpoint.last_healthy()):
                    announce({"healthy": f"last in {path}, which --init_from can start from"})
            if step < self.steps and config.monitor.stop_on_plateau:
                announce({"stopped": f"on a plateau, at step {step:,} of {self.steps:,}"})
            if config.trainer.progress:
                announce({"scoring": "the trained and the untrained encoder"})
            scores, verdict, _ = self._assessment(step)(findings, monitor)
            logged = training.summary() | monitor.latest | {"train/saving_s": checkpoint.seconds}
            output.finish(loggers, step, scores, logged, verdict, monitor.verdict)

    def _train(
        self, callbacks: list[pl.Callback], loggers: list[Logger], checkpoint: LastCheckpoint
    ) -> int:
        """Train up to the last step, and return it."""
        resuming = self.output.resume_step is not None
        seen = gather_objects((resuming, self.output.stored["fingerprint"]))
        require(
            len({resumes for resumes, _ in seen}) == 1,
            f"Not every node can read {checkpoint.path}. Give an --out that they share.",
        )
        require(len(set(seen)) == 1, "The nodes hold different data. Give each the same files.")
        trainer = self.hardware.trainer(
            # Some of timm's models keep layers that serve only their classifier.
            unused_parameters=bool(self.outside) or str(self.config.encoder).startswith(TIMM),
            max_steps=self.steps,
            max_epochs=-1,
            callbacks=callbacks,
            logger=loggers,
        )
        path = checkpoint.path if self.output.resume_step else None
        try:
            trainer.fit(self.method, datamodule=self.data, ckpt_path=path, weights_only=True)
        except Stopped as stop:
            if stop.step is not None:
                saved = f"and saved at step {stop.step:,} of {self.steps:,}"
                announce({"stopped": f"{saved}; resume with --out {self.output.folder}"})
            raise
        if not self.steps:
            checkpoint.save(trainer)
        return trainer.global_step

    def _note_chunks(self, size: int, views: int) -> None:
        settings = self.output.stored["config"]
        settings["trainer"]["chunk_size"] = size
        announce({"chunks": f"{math.ceil(views / size)} of up to {size:,} views, on each process"})
        if global_rank() == 0:
            write_config(self.output.folder, settings)

    @property
    def outside(self) -> str | None:
        return outside_part(self.output.stored)

    @property
    def warm(self) -> bool:
        return starts_warm(self.output.stored["config"])

    def _assessment(self, step: int) -> Assessment:
        config, data, method = self.config, self.data, self.method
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
        )
