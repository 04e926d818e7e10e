"""`crl finetune`."""

import copy
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import ClassifierMonitor
from crl_lightning.data import Corpus, RegularizedDataModule, SupervisedDataModule
from crl_lightning.data.record import Role
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.suite import Reported
from crl_lightning.files import plain
from crl_lightning.methods import FineTune, RegularizationConfig, Regularized
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.reporting.findings import Findings
from crl_lightning.workflows.caller import keeping_global_state
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.config import FinetuneConfig
from crl_lightning.workflows.fitting import Fitting
from crl_lightning.workflows.folder import choose_folder
from crl_lightning.workflows.hardware import Hardware
from crl_lightning.workflows.ignored import refuse_ignored_flags
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.output import announce, claim, conclude
from crl_lightning.workflows.regularization import Regularizer, describe
from crl_lightning.workflows.run import Run
from crl_lightning.workflows.scoring import unreadable
from crl_lightning.workflows.starting import Start

SCRATCH = "scratch"
_EPOCHS, _LAYER_DECAY = 30, 0.75


@keeping_global_state()
def finetune(
    run: str | os.PathLike[str] | None = None,
    *,
    config: FinetuneConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Run:
    """Train the whole network on labels, and score it beside a linear probe of its start.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `FinetuneConfig`.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: Fields of `FinetuneConfig` that override `config`.
    """
    start = Start.read(FinetuneConfig, run, config, encoder, settings)
    start.config.check_parts()
    start.config.out = choose_folder(start.config.out, "finetune")
    with command(start.config.devices, start.config.trainer) as hardware:
        return conclude(*_finetune(start, hardware))


def _finetune(
    start: Start[FinetuneConfig],
    hardware: Hardware,
    within: Path | None = None,
    split: Corpus | None = None,
) -> tuple[Path, bool]:
    """Returns the folder, and whether its run had finished already.

    A run `within` another takes its `split`, which unlabelled images may have changed.
    """
    config = start.config
    corpus = start.open(hardware, config.reinitialize)
    corpus = split or replace(corpus, split=replace(corpus.split, used_labels=True))
    if start.source is None:
        encoder, spec = start.base.start(start.backbone), start.base.checkpoint["encoder"]
    else:
        shape = config.image_size, config.stem, config.encoder_args
        encoder, spec = start.source.continued(start.backbone, *shape)
    if config.freeze_batchnorm is None:
        config.freeze_batchnorm = bool(start.base.pretraining["config"].get("freeze_batchnorm"))
    if config.freeze_batchnorm:
        encoder.freeze_batchnorm()
    stage = start.base.stage
    if config.layer_decay is None:
        config.layer_decay = _LAYER_DECAY if stage.step or stage.warm else 1.0
    gentle = (stage.warm and start.base.outside) or not batch_norms(encoder)
    config.optimizer = config.optimizer.completed(slower=(4 if gentle else 1) / encoder.pace)
    stored, rates = start.stored(spec), (config.layer_decay, config.label_smoothing)
    supply = encoder, hardware, _EPOCHS, config.label_fraction
    classes, facts = len(corpus.labeled.classes), {}
    if config.unlabeled is None:
        data = start.datamodule(corpus, *supply)
        module = FineTune(encoder, classes, config.optimizer, *rates)
    else:
        extra = Regularizer.of(start, encoder, corpus)
        corpus, stored = extra.corpus, extra.stored(stored, config)
        data = joint = cast(
            RegularizedDataModule, start.datamodule(corpus, *supply, extra.datamodule)
        )
        config.regularization.batch_size = joint.unlabeled.batch_size
        module = Regularized(extra.method, classes, config.optimizer, config.regularization, *rates)
        facts = describe(config, joint, extra.new_head)
    if start.earlier is None:
        refuse_ignored_flags(module, config.trainer, start.flags)
    start.source = None  # which frees its checkpoint
    with claim("finetune", config, data.corpus, start.earlier, **stored) as output:
        if not output.finished:
            job = _FineTuning(config, hardware, module, data, output, within=within)
            if config.scratch:
                announce({"scratch": "first, the same steps from random weights"})
                job.rival = Run(_finetune(_from_scratch(start), hardware, output.folder, corpus)[0])
                job.hardware = replace(hardware, since=time.time())
            announce(job.facts(f"fine-tuning, layer decay {config.layer_decay:g}", config.encoder))
            announce(facts)
            launch(job, hardware)
        return output.folder, output.finished


def _from_scratch(start: Start[FinetuneConfig]) -> Start[FinetuneConfig]:
    """The same labels, batches and views, at the rate that suits random weights."""
    config = replace(
        start.config,
        out=os.path.join(str(start.config.out), SCRATCH),
        optimizer=replace(start.config.optimizer, lr=None),
        scratch=False,
        reinitialize=True,
        layer_decay=1.0,
        freeze_batchnorm=False,
        unlabeled=None,
        method={},
        unlabeled_views=ViewsConfig(),
        regularization=RegularizationConfig(),
    )
    return replace(
        Start.read(FinetuneConfig, None, plain(config), start.backbone, {}), data=start.data
    )


@dataclass
class _FineTuning(Fitting[FinetuneConfig, FineTune]):
    rival: Run | None = None

    def __call__(self) -> None:
        with self.output.recording() as (loggers, findings):
            monitor = ClassifierMonitor(self.config.check_every_n_steps, findings.add, compare=True)
            step, logged = self.fit(loggers, monitor, [monitor])
            assert monitor.verdict is not None and monitor.frozen_head is not None
            scores = self._scores(findings, monitor.frozen_head)
            if (slack := logged.get("regularization/slack")) is not None:
                scores["regularization/met"] = slack >= 0
            lead = scores["finetune/top1"] - scores["frozen/top1"]
            verdict = monitor.verdict.with_test_result({"fine-tuning": lead})
            if global_rank() == 0:
                findings.add(verdict)
            self.output.finish(loggers, step, scores, logged, verdict, monitor.verdict)

    def _scores(self, findings: Findings, frozen_head: LinearHead) -> dict[str, Any]:
        corpus, device = self.data.corpus, Device.of(self.hardware.trainer(), self.data.workers)
        module = self.module.to(device.device)
        copy_from_rank_zero(module.buffers())
        first = copy.deepcopy(module.encoder)
        first.load_state_dict(self.output.stored["encoder"]["untrained"])
        before, after = (
            Reported(corpus, device.extract(encoder, corpus.labeled, corpus.rows(Role.REPORTED)))
            for encoder in (first, module.encoder)
        )
        head = module.linear_head()
        scores = after.classifier("finetune", head) | before.classifier("frozen", frozen_head)
        findings.note_answers(after, head)
        if global_rank() == 0:
            for name, value in self.rival.summary.items() if self.rival else ():
                if name.startswith("finetune/"):
                    scores[name.replace("finetune", SCRATCH)] = value
        read = (
            self.data.unlabeled.corpus if isinstance(self.data, RegularizedDataModule) else corpus
        )
        labels = cast(SupervisedDataModule, self.data).labels_used
        counts = {"data/labels": labels, "data/unreadable": unreadable(read)}
        counts |= corpus.labeled.inputs.oddities(module.encoder.form)
        certified = after.certificates(head, self.outside, self.config.certificate)
        return {**scores, **after.facts, **counts, **certified}
