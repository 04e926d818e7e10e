"""`crl pretrain`."""

import copy
import hashlib
import logging
import os
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from crl_lightning.callbacks import LastCheckpoint, Monitor, Progress, StopOnPlateau, TrainingLog
from crl_lightning.data import PretrainDataModule
from crl_lightning.data.catalog import open_catalog
from crl_lightning.evaluation.watch import method_setting
from crl_lightning.methods import Method
from crl_lightning.networks import Encoder, build_encoder
from crl_lightning.networks.encoder import batch_norms
from crl_lightning.networks.timm_models import PREFIX as TIMM
from crl_lightning.reporting.record import CONFIG
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.defaults import complete_optimizer
from crl_lightning.workflows.hardware import COMPILE_AFTER_VIEWS, Hardware, can_compile, global_rank
from crl_lightning.workflows.launch import launch
from crl_lightning.workflows.output import Output, announce, choose_folder, claim, conclude
from crl_lightning.workflows.preparation import Request
from crl_lightning.workflows.run import (
    CHECKPOINT,
    Encoders,
    Run,
    Stage,
    describe_encoder,
    outside_part,
)
from crl_lightning.workflows.scoring import Assessment, Training, describe_labels
from crl_lightning.workflows.settings import build_method

log = logging.getLogger(__name__)


def pretrain(config: PretrainConfig | str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Pretrain an encoder, and score it beside the untrained one.

    Args:
        config: A recipe's name, a YAML file or a `PretrainConfig`.
        settings: Fields of `PretrainConfig` that override it. A section is a dict or a config
            object; `data` and `labeled` may be Datasets, `method` a name, `encoder` a module and
            `views["albumentations"]` a pipeline. A module is copied, not changed.
    """
    request = Request.read(config, settings)
    hardware = Hardware.choose(request.config.devices, request.config.trainer)
    if _split_by_bytes(request.config.out):
        request.use([open_catalog(source).by_bytes() for source in request.sources])
    corpus, backbone = request.corpus(), request.backbone
    chosen = request.completed(corpus, hardware)
    chosen.out = choose_folder(chosen.out, chosen.method["name"].rpartition(".")[2])
    name, size = cast(str, chosen.encoder), cast(int, chosen.image_size)

    torch.manual_seed(chosen.seed)
    if backbone is None:
        encoder = build_encoder(name, size, chosen.stem, chosen.encoder_args)
    else:
        encoder = Encoder(copy.deepcopy(backbone), size).train()
    if chosen.freeze_batchnorm:
        encoder.freeze_batchnorm()
    chosen.optimizer = complete_optimizer(chosen, encoder)
    method = build_method(chosen, encoder)
    data = method.datamodule(
        corpus,
        image_size=size,
        batch_size=chosen.batch_size,
        views=replace(chosen.views, albumentations=request.pipeline),
        seed=chosen.seed,
        workers=chosen.trainer.workers,
        preload=chosen.trainer.cache,
    )
    data.check_ranks(hardware.ranks)

    spec = describe_encoder(encoder, name, chosen.stem, chosen.encoder_args)
    start = "" if backbone is None else _fingerprint(encoder)  # the config cannot describe it
    with claim("pretrain", chosen, corpus, encoder=spec, fingerprint=start) as output:
        already = output.finished
        if not already:
            job = _Pretraining(chosen, hardware, method, data, output)
            announce(job.facts())
            launch(job, hardware)
        return conclude(output.folder, already)


def _split_by_bytes(out: str | None) -> bool:
    """Whether `out` holds a run that compared no pixels, as in format 1, and must go on so."""
    run = Run(out or "")
    if not (out and run.checkpoint_path.exists() and (run.path / CONFIG).exists()):
        return False
    return np.array_equal(run.split.pictures, run.split.hashes)


def _fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256(str([type(layer).__name__ for layer in module.modules()]).encode())
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().double().numpy().tobytes())
    return digest.hexdigest()


@dataclass
class _Pretraining:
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
        torch.manual_seed(config.seed * self.hardware.ranks + global_rank())  # for dropout
        if self.compiled:
            self.data.compile()
            # On a CPU, compiling does not speed up the built-in encoders.
            if self.hardware.accelerator == "cuda" or config.trainer.compile:
                self.method.encoder.compile()  # in place, which keeps the weights' names
        training = TrainingLog(config.trainer.log_every_n_steps)
        checkpoint = LastCheckpoint(output.folder / CHECKPOINT, output.stored)
        with output.recording() as (loggers, findings):
            monitor = Monitor(config.monitor.every_n_steps, findings.follow)
            callbacks: list[pl.Callback] = [training]
            callbacks += [monitor] * config.monitor.enabled
            callbacks += [StopOnPlateau(monitor)] * config.monitor.stop_on_plateau
            callbacks += [checkpoint] + [Progress(monitor)] * config.trainer.progress
            trainer = self.hardware.trainer(
                # Some of timm's models keep layers that serve only their classifier.
                unused_parameters=bool(self.outside) or str(config.encoder).startswith(TIMM),
                max_steps=self.steps,
                max_epochs=-1,
                callbacks=callbacks,
                logger=loggers,
            )
            resume = checkpoint.path if output.resume_step else None
            trainer.fit(self.method, datamodule=self.data, ckpt_path=resume, weights_only=True)
            if not self.steps:
                checkpoint.save(trainer)
            step = trainer.global_step
            if step < self.steps and config.monitor.stop_on_plateau:
                announce({"stopped": f"on a plateau, at step {step:,} of {self.steps:,}"})
            if config.trainer.progress:
                announce({"scoring": "the trained and the untrained encoder"})
            scores, verdict, _ = self._assessment(step)(findings, monitor)
            logged = training.summary() | monitor.latest
            output.finish(loggers, step, scores, logged, verdict, monitor.verdict)

    @property
    def outside(self) -> str | None:
        return outside_part(self.output.stored["config"])

    def _assessment(self, step: int) -> Assessment:
        config, data, method = self.config, self.data, self.method
        untrained = copy.deepcopy(method.encoder)
        untrained.load_state_dict(self.output.stored["encoder"]["untrained"])
        setting = method_setting(method, method.contrast(data.batch_size, self.hardware.ranks))
        return Assessment(
            data.corpus,
            Encoders(method.encoder, untrained),
            Stage(step, method.warmup_steps, finished=True),
            self.hardware,
            config.certificate,
            self.outside,
            Training(method, setting, data.views, data.positives()),
            seed=config.seed,
            workers=config.trainer.workers,
        )
