"""Training as each rank runs it, for any command: the Trainer, its callbacks and its resume."""

import logging
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from crl_lightning.callbacks import (
    GradientCache,
    LastCheckpoint,
    Progress,
    SaveOnSignal,
    SeedEachStep,
    TrainingLog,
)
from crl_lightning.callbacks.compiling import Compile
from crl_lightning.callbacks.judging import Judging
from crl_lightning.callbacks.timing import TimeSpent
from crl_lightning.data import PretrainDataModule
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import require
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.reporting.speed import Setup, speed_advice
from crl_lightning.signals import Stopped
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.config import PretrainConfig, SupervisedConfig
from crl_lightning.workflows.describing import describe_data
from crl_lightning.workflows.hardware import Hardware, can_compile
from crl_lightning.workflows.ignored import ignored_settings
from crl_lightning.workflows.output import Output, announce, write_config
from crl_lightning.workflows.run import CHECKPOINT, outside_part

log = logging.getLogger(__name__)


@dataclass
class Fitting[C: PretrainConfig | SupervisedConfig, M: Trainable]:
    """A subclass is called on each rank, and calls `fit`."""

    config: C
    hardware: Hardware
    module: M
    data: PretrainDataModule
    output: Output
    within: Path | None = field(default=None, kw_only=True)  # the run that this is a part of
    _chunked = False

    def __post_init__(self) -> None:
        config, data = self.config, self.data
        by_epochs = None if config.epochs is None else config.epochs * data.steps_per_epoch
        self.steps = min(limit for limit in (by_epochs, config.max_steps) if limit is not None)
        views = self.steps * data.views_per_step
        data.keep(self.steps - (self.output.resume_step or 0), self.hardware.devices)
        asked = config.trainer.compile
        # On a CPU, compiling does not speed up the built-in encoders.
        self._compiles_networks = self.module.has_networks_to_compile and (
            self.hardware.accelerator == "cuda" or bool(asked)
        )
        self._can_compile = self._compiles_networks or data.feed.views is not None
        self.compiled = self._can_compile and (
            self.hardware.repays_compiling(views, data.feed.volume) if asked is None else asked
        )

    @property
    def outside(self) -> str | None:
        """The part whose history is unknown, if any."""
        return outside_part(self.output.stored.get("pretraining", self.output.stored))

    def facts(self, what: str, name: str | None = None) -> dict[str, str]:
        """What to print at the start. `what` is trained, on the encoder of that `name`."""
        config, data, start = self.config, self.data, self.output.resume_step
        spec, about = self.output.stored["encoder"], data.describe()
        stem = f" with the {spec['stem']} stem" if spec["stem"] else ""
        norms = batch_norms(self.module.encoder)
        frozen = ", BatchNorm frozen" * bool(norms and not norms[0].training)
        length = f"{self.steps:,} steps of {data.batch_size}"
        epochs = round(self.steps / data.steps_per_epoch, 1)
        rate = f"{config.optimizer.name} at {config.optimizer.peak_rate(data.batch_size):.3g}"
        ignored = ignored_settings(self.module, config.trainer)
        reasons = "; ".join(f"{setting}, which {reason}" for setting, reason in ignored.items())
        return {
            "data": f"{about['amount']} in {config.data}",
            **describe_data(data.corpus),
            "model": f"{what}, {name or spec['name']}{stem}, {about['form']}{frozen}",
            **self.module.start_facts(),
            "views": config.views.describe(),
            "training": f"{length} ({epochs:g} epochs), {rate}"
            + (f", resuming from step {start:,}" if start else ""),
            **({"ignored": reasons} if ignored else {}),
        }

    def fit(
        self, loggers: list[Logger], monitor: Judging, watching: list[pl.Callback]
    ) -> tuple[int, dict[str, Any]]:
        """Train up to the last step. Returns that, and the summary's values of the training."""
        config, output = self.config, self.output
        self._settle_compiling()
        training = TrainingLog(config.trainer.log_every_n_steps)
        checkpoint = LastCheckpoint(
            output.folder / CHECKPOINT,
            output.stored,
            config.checkpoint.every_seconds,
            config.checkpoint.milestones,
            monitor,
        )
        clock = TimeSpent(self.hardware.since, monitor, checkpoint)
        callbacks: list[pl.Callback] = [clock, SeedEachStep(config.seed), training]
        if any(weight.requires_grad for weight in self.module.encoder.parameters()):
            callbacks += [GradientCache(config.trainer.chunk_size, self._note_chunks)]
        if self.compiled:
            callbacks += [Compile(self._compiles_networks)]
        callbacks += [*watching, checkpoint, SaveOnSignal(checkpoint)]
        callbacks += [Progress(monitor)] * config.trainer.progress
        try:
            step = self._train(callbacks, loggers, checkpoint)
        finally:
            if monitor.verdict and monitor.verdict.bad and (path := checkpoint.last_healthy()):
                self.name_healthy(str(path))
        output.trained_at = time.time()
        logged = training.summary() | monitor.latest | {"train/saving_s": checkpoint.seconds}
        return step, logged | self._times(clock.seconds())

    def _settle_compiling(self) -> None:
        """Try the compiler, and print the hardware. Only a rank may ask, as that takes its GPU."""
        hardware, data = self.hardware, self.data
        asked = self.compiled and self.config.trainer.compile
        self.compiled = self.compiled and all(gather_objects(can_compile(hardware.accelerator)))
        if asked and not self.compiled and global_rank() == 0:
            log.warning(
                "torch.compile does not work here (is there a C++ compiler?); going on without."
            )
        compiled = "compiled" if self.compiled else "not compiled"
        workers = data.worker_count(hardware.accelerator, hardware.ranks)
        announce({"hardware": f"{hardware}, {compiled}, {workers} workers, {data.feed.place}"})

    def _times(self, spent: dict[str, float]) -> dict[str, Any]:
        if "model" not in spent:
            return {}
        pretraining = isinstance(self.config, PretrainConfig)
        setup = Setup(
            on_gpu=self.hardware.accelerator != "cpu",
            compiled=self.compiled or not self._can_compile,  # or it would be advised
            chunked=self._chunked,
            decodes=self.data.feed.decodes,
            checks="--monitor.every_n_steps" if pretraining else "--check_every_n_steps",
        )
        times = {f"time/{part}_s": seconds for part, seconds in spent.items()}
        return times | {"time/advice": speed_advice(spent, setup)}

    def name_healthy(self, path: str) -> None:
        """Called if training ends on a bad verdict, with the last checkpoint before a good one."""

    def _train(
        self, callbacks: list[pl.Callback], loggers: list[Logger], checkpoint: LastCheckpoint
    ) -> int:
        resuming, stored = self.output.resume_step is not None, self.output.stored
        seen = gather_objects((resuming, stored["fingerprint"]))
        require(
            len({resumes for resumes, _ in seen}) == 1,
            f"Not every node can read {checkpoint.path}. Give an --out that they share.",
        )
        require(len(set(seen)) == 1, "The nodes hold different data. Give each the same files.")
        # torch's own BatchNorm rounds differently, which flips a few ReLUs and moves the gradient
        # by a thousandth. Whoever gives up a GPU's speed for fp32 wants results that compare.
        hardware = self.hardware
        exact = hardware.accelerator == "cuda" and hardware.precision == "32-true"
        self.module.rounds_as_several = exact
        trainer = hardware.trainer(
            unused_parameters=self._unused_parameters(),
            max_steps=self.steps,
            max_epochs=-1,
            callbacks=callbacks,
            logger=loggers,
        )
        path = checkpoint.path if self.output.resume_step else None
        try:
            trainer.fit(self.module, datamodule=self.data, ckpt_path=path, weights_only=True)
        except Stopped as stop:
            if stop.step is not None:
                saved = f"and saved at step {stop.step:,} of {self.steps:,}"
                announce(
                    {"stopped": f"{saved}; resume with --out {self.within or self.output.folder}"}
                )
            raise
        if not self.steps:
            checkpoint.save(trainer)
        return trainer.global_step

    def _unused_parameters(self) -> Literal["fixed", "varying"] | None:
        """A library's model may have layers that no step reaches. A user's code may do anything."""
        parts = [each for each in self.module.modules() if isinstance(each, Trainable)]
        ours = all(type(each).__module__.startswith("crl_lightning.") for each in parts)
        if ours and self.module.encoder.has_spare_weights:
            return "fixed"
        return "varying" if self.outside else None

    def _note_chunks(self, size: int, views: int) -> None:
        settings = self.output.stored["config"]
        settings["trainer"]["chunk_size"], self._chunked = size, True
        announce({"chunks": f"{math.ceil(views / size)} of up to {size:,} views, on each process"})
        if global_rank() == 0:
            write_config(self.output.folder, settings)
