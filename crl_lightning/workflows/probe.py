"""`crl probe`."""

import os
from functools import partial
from typing import Any

from torch import nn

from crl_lightning.callbacks import LastCheckpoint
from crl_lightning.data import load_corpus
from crl_lightning.workflows.config import ProbeConfig
from crl_lightning.workflows.folder import choose_folder
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.output import Output, announce, claim, conclude
from crl_lightning.workflows.run import CHECKPOINT, Run
from crl_lightning.workflows.scoring import Assessment, describe_labels
from crl_lightning.workflows.settings import command_settings, detach_datasets, source_run


def probe(
    run: str | os.PathLike[str] | None = None,
    *,
    config: ProbeConfig | str | os.PathLike[str] | None = None,
    encoder: nn.Module | None = None,
    **settings: Any,
) -> Run:
    """Fit a linear probe on a run's frozen encoder, and score it beside the untrained one.

    Args:
        run: A run's folder or checkpoint, or the `Run` that `pretrain` returned.
        config: A YAML file or a `ProbeConfig`.
        encoder: The module, if the run's cannot be rebuilt from its class path.
        settings: Fields of `ProbeConfig` that override `config`.
    """
    datasets = detach_datasets(settings)
    chosen = command_settings(ProbeConfig, run, config, settings)
    source = source_run(chosen)
    with command(chosen.devices, chosen.trainer) as hardware:
        encoders = source.encoders(encoder)
        labeled = datasets.get("data", source.labeled_data if chosen.data is None else chosen.data)
        corpus = load_corpus(labeled, labeled, split_seed=chosen.split_seed, inherited=source.split)
        chosen.data, chosen.out = corpus.labeled.name, choose_folder(chosen.out, "probe")
        assessment = Assessment(
            corpus,
            encoders,
            source.stage,
            hardware,
            chosen.certificate,
            source.outside,
            penalty=chosen.penalty,
            seed=chosen.seed,
            batch_size=chosen.batch_size,
            workers=chosen.trainer.workers,
        )
        # A run that has trained on since the last probe is another input.
        origin = f"/{source.origin}"
        stored = {"encoder": source.checkpoint["encoder"], "pretraining": source.pretraining}
        with claim("probe", chosen, corpus, fingerprint=origin, **stored) as output:
            if not output.finished:
                announce(
                    {"run": chosen.run, "labels": describe_labels(corpus), "hardware": hardware}
                )
                launch(partial(_probe, assessment, output), hardware)
            return conclude(output.folder, output.finished)


def _probe(assessment: Assessment, output: Output) -> None:
    with output.recording() as (loggers, findings):
        scores, verdict, trainer = assessment(findings)
        assert trainer is not None
        checkpoint = LastCheckpoint(output.folder / CHECKPOINT, output.stored)
        trainer.callbacks.append(checkpoint)  # type: ignore[attr-defined]
        checkpoint.save(trainer)
        output.finish(loggers, 0, scores, {}, verdict)
