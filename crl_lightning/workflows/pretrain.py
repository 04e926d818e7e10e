"""`crl pretrain`."""

import os
from dataclasses import replace
from typing import Any

from crl_lightning.imports import OBJECT
from crl_lightning.methods import Method
from crl_lightning.networks.weights import weights_digest
from crl_lightning.randomness import seed_torch
from crl_lightning.workflows.caller import keeping_global_state
from crl_lightning.workflows.config import PretrainConfig
from crl_lightning.workflows.defaults import complete_optimizer
from crl_lightning.workflows.folder import choose_folder, locked
from crl_lightning.workflows.ignored import refuse_ignored_flags
from crl_lightning.workflows.launch import command, launch
from crl_lightning.workflows.output import announce, claim, conclude
from crl_lightning.workflows.preparation import Request
from crl_lightning.workflows.run import Run
from crl_lightning.workflows.settings import build_method, take_head
from crl_lightning.workflows.training import Pretraining


@keeping_global_state()
def pretrain(config: PretrainConfig | str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Pretrain an encoder, and score it beside the untrained one.

    Args:
        config: A recipe's name, a YAML file or a `PretrainConfig`.
        settings: Fields of `PretrainConfig` that override it. A section is a dict or a config
            object; `data` and `labeled` may be Datasets, `method` a name, `encoder` a module and
            `views["albumentations"]` a pipeline. A module is copied, not changed.
    """
    request = Request.read(config, settings, resuming=True)
    with command(request.config.devices, request.config.trainer) as hardware:
        if request.earlier is not None:
            with locked(request.earlier.path):  # a second job is refused before its long scan
                if request.finished_without_data:
                    return conclude(request.earlier.path, already=True)
        corpus = request.corpus()
        chosen = request.completed(corpus, hardware)
        chosen.out = choose_folder(chosen.out, chosen.method["name"].rpartition(".")[2])
        seed_torch(chosen.seed)
        encoder, spec = request.encoder(chosen, corpus)
        if chosen.freeze_batchnorm:
            encoder.freeze_batchnorm()
        chosen.optimizer = complete_optimizer(chosen, encoder)
        method = build_method(chosen, encoder)
        if request.earlier is None:
            refuse_ignored_flags(method, chosen.trainer, settings)
        origin = request.parent and _inherit(method, request.parent)
        data = method.datamodule(
            corpus,
            image_size=chosen.image_size,
            batch_size=chosen.batch_size,
            views=replace(chosen.views, albumentations=request.pipeline),
            seed=chosen.seed,
            workers=chosen.trainer.workers,
            preload=chosen.trainer.cache,
            ranks=hardware.ranks,
            accelerator=hardware.accelerator,
        )
        chosen.batch_size = data.batch_size
        indescribable = spec["name"].startswith(OBJECT) and not chosen.init_from
        stored: dict[str, Any] = {"encoder": spec, "ancestry": request.ancestry}
        stored["default_optimizer"] = request.default_optimizer
        stored["fingerprint"] = weights_digest(encoder) if indescribable else ""
        request.parent = None  # which frees its checkpoint
        with claim("pretrain", chosen, corpus, request.earlier, **stored) as output:
            if not output.finished:
                job = Pretraining(chosen, hardware, method, data, output)
                facts = job.facts(chosen.method["name"], chosen.encoder)
                announce(facts | ({"start": origin} if origin else {}))
                launch(job, hardware)
            return conclude(output.folder, output.finished)


def _inherit(method: Method, parent: Run) -> str:
    """Load the parent's weights outside the encoder, if they fit, and say what was taken."""
    taken = "encoder and head" if take_head(method, parent) else "encoder, with a new head,"
    return f"the {taken} of {os.fspath(parent)} at step {parent.stage.step:,}"
