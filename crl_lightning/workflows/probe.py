"""`crl probe`."""

import os
import secrets
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from crl_lightning.callbacks import ClassifierMonitor, LastCheckpoint
from crl_lightning.data.corpus import check_classes
from crl_lightning.data.embeddings import read_embeddings
from crl_lightning.data.forms import describe_form
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.evaluation.embeddings import OUTSIDE, Embeddings
from crl_lightning.evaluation.verdict import verdict_alone
from crl_lightning.files import plain
from crl_lightning.methods import LinearProbe
from crl_lightning.workflows.caller import keeping_global_state
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.config import ProbeConfig
from crl_lightning.workflows.describing import describe_data
from crl_lightning.workflows.fitting import Fitting
from crl_lightning.workflows.folder import choose_folder, hold
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.ignored import refuse_ignored_flags
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.output import (
    Output,
    announce,
    claim,
    conclude,
    scoring_facts,
    write_config,
)
from crl_lightning.workflows.run import CHECKPOINT, Run
from crl_lightning.workflows.scoring import Assessment
from crl_lightning.workflows.starting import Start

_EPOCHS = 90


@keeping_global_state()
def probe(
    run: str | os.PathLike[str] | None = None,
    *,
    config: ProbeConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Run:
    """Score the frozen features of a run, of an encoder, or in a file of embeddings.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `ProbeConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `ProbeConfig` that override `config`.
    """
    start = Start.read(ProbeConfig, run, config, encoder, settings)
    chosen = start.config
    chosen.check_parts()
    chosen.out = choose_folder(chosen.out, "probe")
    with command(1 if chosen.embeddings else chosen.devices, chosen.trainer) as hardware:
        if chosen.embeddings:
            return _probe_file(chosen, hardware)
        corpus, base = start.open(hardware), start.base
        assessment = Assessment(
            corpus,
            base.encoders(start.backbone),
            base.stage,
            hardware,
            chosen.certificate,
            base.outside,
            penalty=chosen.penalty,
            folds=chosen.folds,
            label_curve=chosen.label_curve,
            seed=chosen.seed,
            batch_size=chosen.batch_size if chosen.protocol == "solved" else None,
            workers=chosen.trainer.workers,
            progress=chosen.trainer.progress,
            described=f"{chosen.encoder} {chosen.stem} {chosen.encoder_args}",
        )
        trained, stored = assessment.encoders.trained, start.stored(base.checkpoint["encoder"])
        if chosen.protocol == "sgd":
            data = start.datamodule(corpus, trained, hardware, _EPOCHS)
            chosen.optimizer = chosen.optimizer.completed()
            module = LinearProbe(trained, len(data.classes), optimizer=chosen.optimizer)
            if start.earlier is None:
                refuse_ignored_flags(module, chosen.trainer, start.flags)
        start.source = None  # which frees its checkpoint
        del base
        with claim("probe", chosen, corpus, start.earlier, **stored) as output:
            if not output.finished and chosen.protocol == "sgd":
                job = _BySGD(chosen, hardware, module, data, output, assessment)
                announce(job.facts("linear probe", chosen.encoder))
                launch(job, hardware)
            elif not output.finished:
                what = {"run": chosen.run} if chosen.run else {"encoder": chosen.encoder}
                labels = {"size": describe_form(trained.form), **describe_data(corpus)}
                announce({**what, **trained.facts(), **labels, "hardware": hardware})
                launch(partial(_solve, assessment, output), hardware)
            return conclude(output.folder, output.finished)


def _solve(assessment: Assessment, output: Output) -> None:
    with output.recording() as (loggers, findings):
        scores, verdict, head = assessment(findings)
        assert head is not None
        checkpoint = LastCheckpoint(output.folder / CHECKPOINT, output.stored)
        trainer, classes = (
            assessment.hardware.trainer(callbacks=[checkpoint]),
            output.stored["classes"],
        )
        module = LinearProbe(
            assessment.encoders.trained, len(classes), assessment.penalty, assessment.folds
        )
        module.classes, module.trainer = classes, trainer
        trainer.strategy.connect(module)
        module.set_solution(head, scores["probe/penalty"])
        checkpoint.save(trainer)
        output.finish(loggers, 0, scores, {}, verdict)


@dataclass
class _BySGD(Fitting[ProbeConfig, LinearProbe]):
    assessment: Assessment

    def __call__(self) -> None:
        with self.output.recording() as (loggers, findings):
            monitor = ClassifierMonitor(self.config.check_every_n_steps, compare=True)
            step, logged = self.fit(loggers, monitor, [monitor])
            module = self.module.to(self.assessment.device.device)
            copy_from_rank_zero(module.buffers())
            self.assessment.head = module.linear_head()
            scores, verdict, _ = self.assessment(findings)
            if monitor.verdict and monitor.verdict.bad:  # the layer is what predict and export use
                verdict = monitor.verdict
                if global_rank() == 0:
                    findings.add(verdict._replace(step=findings.step))
            self.output.finish(loggers, step, scores, logged, verdict)


def _probe_file(config: ProbeConfig, hardware: Hardware) -> Run:
    file = read_embeddings(Path(str(config.embeddings)))
    check_classes(file.catalog, "Save them as the array labels.")
    embeddings = Embeddings.split(file, config.split_seed, as_declared=True)
    corpus, (rows, width) = embeddings.corpus, file.values.shape
    with hold(config) as folder:
        announce({"embeddings": f"{rows:,} x {width:,}", **describe_data(corpus)})
        stored = {"config": plain(config), "command": "probe", "run_id": secrets.token_hex(4)}
        output = Output(folder, stored, scoring_facts(corpus))
        if global_rank() == 0:
            write_config(folder, config)
        with output.recording(file.names) as (loggers, findings):
            device = torch.device(hardware.accelerator)
            fitted, reported = embeddings.probe(device, config.penalty, config.folds)
            scores = reported.facts | reported.frozen(fitted, config.seed, config.label_curve)
            scores |= reported.certificates(fitted.head, OUTSIDE, config.certificate)
            check = embeddings.check()
            scores |= {k: v for k, v in check.scores.items() if k.startswith("health/")}
            findings.note_answers(reported, fitted.head)
            if global_rank() == 0:
                findings.add(verdict_alone(check), check)
            output.finish(loggers, 0, scores, {}, verdict_alone(check))
        return conclude(folder)
