"""Training as each rank runs it, for any command: the Trainer, its callbacks and its resume."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger

from crl_lightning.callbacks import (
    GradientCache,
    LastCheckpoint,
    Progress,
    SaveOnSignal,
    SeedEachStep,
    TrainingLog,
)
from crl_lightning.callbacks.compiling import Compile
from crl_lightning.callbacks.evaluating import EvaluationCallback
from crl_lightning.callbacks.timing import TimeSpent
from crl_lightning.cluster import global_rank
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.plugins import Plugins
from crl_lightning.config.schema import PretrainConfig, RunConfig, TrainerConfig
from crl_lightning.data import PretrainDataModule
from crl_lightning.distributed import gather_objects
from crl_lightning.engine.trainer import can_compile, make_trainer
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.reporting.data_facts import describe_data
from crl_lightning.reporting.findings import Findings
from crl_lightning.reporting.record import flat_settings
from crl_lightning.reporting.speed import Setup, speed_advice
from crl_lightning.reporting.terminal import announce
from crl_lightning.reporting.tracking import public_settings
from crl_lightning.runs.checkpoint import CHECKPOINT
from crl_lightning.runs.writer import RunWriter
from crl_lightning.signals import Stopped

log = logging.getLogger(__name__)

# Compiling is faster overall from so many views of 32 x 32 pixels on. A CPU pays 12 s for it, and
# saves 9 microseconds a view.
_COMPILE_AFTER_VIEWS = {"cpu": 2_000_000, "cuda": 20_000_000, "mps": math.inf}


class Trained(NamedTuple):
    """The last step of a training, and the summary's values that it `logged` on the way."""

    step: int
    logged: Mapping[str, Any]


class AddRunState(pl.Callback):
    """Makes every checkpoint that the Trainer saves one of the run, whichever callback asks."""

    def __init__(self, writer: RunWriter) -> None:
        self.writer = writer

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self.writer.checkpoint_entries())


def ignored_settings(module: Trainable, trainer: TrainerConfig) -> dict[str, str]:
    """Return the dotted name of each setting that has no effect on `module`, with the reason."""
    ignored = dict(module.ignored_settings)
    if trainer.compile and not module.has_networks_to_compile:
        ignored["trainer.compile"] = "does not go with masked text, which is never compiled"
    return ignored


@dataclass
class Training[C: RunConfig, M: Trainable]:
    """A module and its data. It is made once, sent to each rank, and fitted there.

    `within` is the run that this one is a part of.
    """

    config: C
    hardware: Hardware
    module: M
    data: PretrainDataModule
    writer: RunWriter
    plugins: Plugins = field(default_factory=Plugins)
    within: Path | None = None
    _chunked: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        config, hardware, data = self.config, self.hardware, self.data
        by_epochs = None if config.epochs is None else config.epochs * data.steps_per_epoch
        self.steps = min(limit for limit in (by_epochs, config.max_steps) if limit is not None)
        data.keep(self.steps - (self.writer.resume_step or 0), hardware.devices)
        asked = config.trainer.compile
        # On a CPU, compiling does not speed up the built-in encoders.
        self._compiles_networks = self.module.has_networks_to_compile and (
            hardware.accelerator == "cuda" or bool(asked)
        )
        self._can_compile = self._compiles_networks or data.view_loader.views is not None
        views = self.steps * data.views_per_step * max(1, data.view_loader.volume / 32**2)
        long = views / hardware.ranks >= _COMPILE_AFTER_VIEWS[hardware.accelerator]
        self.compiled = self._can_compile and (long if asked is None else asked)

    def facts(self, what: str) -> dict[str, str]:
        """Return the lines to print at the start. `what` is trained, such as a method's name."""
        config, data, start = self.config, self.data, self.writer.resume_step
        spec, about = self.writer.state.encoder, data.describe()
        stem = f" with the {spec.stem} stem" if spec.stem else ""
        norms = batch_norms(self.module.encoder)
        frozen = ", BatchNorm frozen" * bool(norms and not norms[-1].training)
        length = f"{self.steps:,} steps of {data.batch_size}"
        epochs = round(self.steps / data.steps_per_epoch, 1)
        optimizer = (
            f"{config.optimizer.name} at {config.optimizer.peak_learning_rate(data.batch_size):.3g}"
        )
        ignored = ignored_settings(self.module, config.trainer)
        reasons = "; ".join(f"{setting}, which {reason}" for setting, reason in ignored.items())
        return {
            "data": f"{about['amount']} in {config.data}",
            **describe_data(data.corpus),
            "model": f"{what}, {config.encoder or spec.name}{stem}, {about['form']}{frozen}",
            **self.module.start_facts(),
            "views": config.views.describe(),
            "training": f"{length} ({epochs:g} epochs), {optimizer}"
            + (f", resuming from step {start:,}" if start else ""),
            **({"ignored": reasons} if ignored else {}),
        }

    @contextmanager
    def logging(self, findings: Findings) -> Iterator[list[Logger]]:
        """Yield the run's loggers and then the user's, which stay open for the final scores."""
        with self.writer.logging(findings) as ours:
            finalizers = [logger.finalize for logger in self.plugins.loggers]
            for logger in self.plugins.loggers:  # the Trainer would close them before the scoring
                vars(logger)["finalize"] = lambda status, save=logger.save: save()
            status, settings = "failed", public_settings(plain(self.writer.config))
            try:
                for logger in self.plugins.loggers if self.writer.resume_step is None else ():
                    logger.log_hyperparams(flat_settings(settings))
                yield [*ours, *self.plugins.loggers]
                status = "success"
            finally:
                for logger, finalize in zip(self.plugins.loggers, finalizers, strict=True):
                    del vars(logger)["finalize"]
                    finalize(status)

    def fit(
        self, loggers: list[Logger], monitor: EvaluationCallback, monitoring: Sequence[pl.Callback]
    ) -> Trained:
        """Train up to the last step. `monitoring` holds `monitor`, unless that is turned off."""
        config, writer = self.config, self.writer
        self._settle_compiling()
        training = TrainingLog(config.trainer.log_every_n_steps)
        checkpoint = LastCheckpoint(
            writer.folder / CHECKPOINT,
            every_seconds=config.checkpoint.every_seconds,
            milestones=config.checkpoint.milestones,
            monitor=monitor,
        )
        clock = TimeSpent(self.hardware.since, monitor, checkpoint)
        callbacks: list[pl.Callback] = [clock, SeedEachStep(config.seed), training]
        if any(weight.requires_grad for weight in self.module.encoder.parameters()):
            callbacks += [GradientCache(config.trainer.chunk_size, self._note_chunks)]
        if self.compiled:
            callbacks += [Compile(self._compiles_networks)]
        # The user's come before the checkpoint, which must hold their state after the step.
        callbacks += [*monitoring, *self.plugins.callbacks, AddRunState(writer)]
        callbacks += [checkpoint, SaveOnSignal(checkpoint)]
        callbacks += [Progress(monitor)] * config.trainer.progress
        try:
            step = self._train(callbacks, loggers, checkpoint)
        finally:
            went_wrong = monitor.verdict and monitor.verdict.bad and config.command == "pretrain"
            if went_wrong and (path := checkpoint.last_healthy()):
                announce({"healthy": f"last in {path}, which --init_from can start from"})
        writer.trained_at = time.time()
        logged = training.summary() | monitor.latest | {"train/saving_s": checkpoint.seconds}
        return Trained(step, logged | self._times(clock.seconds()))

    def _settle_compiling(self) -> None:
        """Try the compiler, and print the hardware. Only a rank may try, as that takes its GPU."""
        hardware, data = self.hardware, self.data
        asked = self.compiled and self.config.trainer.compile
        self.compiled = self.compiled and all(gather_objects(can_compile(hardware.accelerator)))
        if asked and not self.compiled and global_rank() == 0:
            log.warning(
                "torch.compile does not work here (is there a C++ compiler?); going on without."
            )
        compiled = "compiled" if self.compiled else "not compiled"
        workers = data.worker_count(hardware.accelerator, hardware.ranks)
        announce(
            {"hardware": f"{hardware}, {compiled}, {workers} workers, {data.view_loader.place}"}
        )

    def _times(self, spent: dict[str, float]) -> dict[str, Any]:
        if "model" not in spent:
            return {}
        pretraining = isinstance(self.config, PretrainConfig)
        setup = Setup(
            on_gpu=self.hardware.accelerator != "cpu",
            compiled=self.compiled or not self._can_compile,  # or it would be advised
            chunked=self._chunked,
            decodes=self.data.view_loader.decodes,
            interval_flag="--monitor.every_n_steps" if pretraining else "--check_every_n_steps",
        )
        times = {f"time/{part}_s": seconds for part, seconds in spent.items()}
        return times | {"time/advice": speed_advice(spent, setup)}

    def _train(
        self, callbacks: list[pl.Callback], loggers: list[Logger], checkpoint: LastCheckpoint
    ) -> int:
        writer, hardware = self.writer, self.hardware
        seen = gather_objects((writer.resume_step is not None, writer.state.fingerprint))
        require(
            len({resumes for resumes, _ in seen}) == 1,
            f"Not every node can read {checkpoint.path}. Give an --out that they share.",
        )
        require(len(set(seen)) == 1, "The nodes hold different data. Give each the same files.")
        # torch's own BatchNorm rounds differently, which flips a few ReLUs and moves the gradient
        # by a thousandth. Whoever gives up a GPU's speed for fp32 wants results that compare.
        exact = hardware.accelerator == "cuda" and hardware.precision == "32-true"
        self.module.rounds_as_several, self.module.describes_itself = exact, False
        for callback in self.plugins.callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(writer.folder / "model_checkpoints")
        trainer = make_trainer(
            hardware,
            callbacks,
            self._unused_parameters(),
            max_steps=self.steps,
            max_epochs=-1,
            logger=loggers or DummyLogger(),  # some of Lightning's callbacks refuse to go without
            log_every_n_steps=self.config.trainer.log_every_n_steps,
        )
        path = checkpoint.path if writer.resume_step else None
        try:
            trainer.fit(self.module, datamodule=self.data, ckpt_path=path, weights_only=True)
        except Stopped as stop:
            if stop.step is not None:
                saved = f"and saved at step {stop.step:,} of {self.steps:,}"
                announce({"stopped": f"{saved}; resume with --out {self.within or writer.folder}"})
            raise
        if not self.steps:
            checkpoint.save(trainer)
        return trainer.global_step

    def _unused_parameters(self) -> Literal["fixed", "varying"] | None:
        """A library's model may have layers that no step reaches. A user's code may do anything."""
        parts = [each for each in self.module.modules() if isinstance(each, Trainable)]
        ours = all(type(each).__module__.startswith("crl_lightning.") for each in parts)
        if ours and self.module.encoder.has_unused_weights:
            return "fixed"
        return "varying" if self.writer.state.history().unknown_history else None

    def _note_chunks(self, size: int, views: int) -> None:
        self._chunked = True
        announce({"chunks": f"{math.ceil(views / size)} of up to {size:,} views, on each process"})
        self.writer.write_config(trainer=replace(self.config.trainer, chunk_size=size))
