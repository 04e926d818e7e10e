"""The checkpoint file: reading it into a `RunState`, and the entries that a run adds to it."""

import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch

from crl_lightning.callbacks.history import History
from crl_lightning.config.schema import FinetuneConfig, PretrainConfig, ProbeConfig, RunConfig
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.files import plain
from crl_lightning.imports import class_path
from crl_lightning.methods import METHODS, MaskedText
from crl_lightning.methods.trainable import DESCRIPTION, DESCRIPTION_VERSION
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.runs.kept import kept_share
from crl_lightning.runs.migrations import FORMAT_VERSION, upgrade, upgrade_settings
from crl_lightning.runs.state import Ancestry, Pretraining, RunState, Stage, without_encoder

CHECKPOINT = "last.ckpt"
_SCHEMAS: dict[str, type[RunConfig]] = {
    schema.command: schema for schema in (PretrainConfig, ProbeConfig, FinetuneConfig)
}


class Damaged(UserError):
    """A checkpoint that cannot be read."""


def read_state(path: Path) -> RunState:
    """Return what a checkpoint of any format says. No code from the file is run."""
    checkpoint = _load(path)
    require(
        isinstance(checkpoint, dict) and checkpoint.keys() & {"format_version", DESCRIPTION},
        f"{path} was not written by crl. Give the --out folder of an earlier run.",
    )
    if "format_version" not in checkpoint:
        known = checkpoint[DESCRIPTION]["version"] <= DESCRIPTION_VERSION
        require(known, f"{path} was written by a later release. Upgrade crl_lightning.")
        return _read_own_training(checkpoint)
    require(
        checkpoint["format_version"] <= FORMAT_VERSION,
        f"{path} has format {checkpoint['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade crl_lightning.",
    )
    stored = upgrade(checkpoint)
    parent, before, classifier = (stored.get(k) for k in ("ancestry", "pretraining", "classifier"))
    return RunState(
        config=restore_config(_SCHEMAS[stored["command"]], stored["config"]),
        encoder=EncoderSpec(**stored["encoder"]),
        split=SplitRecord.from_state_dict(stored["split"]),
        classes=stored["classes"],
        fingerprint=stored["fingerprint"],
        ancestry=parent and _read_ancestry(parent),
        pretraining=before and _read_pretraining(before),
        default_optimizer=stored.get("default_optimizer", False),
        literal_layouts=stored["literal_layouts"],
        run_id=stored["run_id"],
        step=stored["global_step"],
        warmup_steps=stored.get("warmup_steps", 0),
        weights=stored["state_dict"],
        classifier=classifier and LinearHead(**classifier),
        kept_share=kept_share(stored),
    )


def checkpoint_entries(state: RunState) -> dict[str, Any]:
    """Return what a run adds to Lightning's checkpoint, which holds the step and the weights."""
    entries: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "command": state.config.command,
        "config": plain(state.config),
        "encoder": dict(vars(state.encoder)),
        "split": state.split.state_dict(),
        "ancestry": None,
    }
    for name in ("classes", "fingerprint", "default_optimizer", "literal_layouts", "run_id"):
        entries[name] = getattr(state, name)
    if parent := state.ancestry:
        split, unknown = parent.split.state_dict(), parent.unknown_history
        entries["ancestry"] = {"split": split, "outside": unknown, "origin": parent.origin}
    if before := state.pretraining:
        entries["pretraining"] = {
            "config": plain(before.config),
            "default_optimizer": before.default_optimizer,
            "stage": before.stage._asdict(),
            "state_dict": before.head,
            "ancestry": {"outside": before.unknown_history},
        }
    return entries


def restore_config[C](schema: type[C], settings: Mapping[str, Any]) -> C:
    """Return a stored config. It is not checked, as today's limits must not shut out an old run."""
    config, settings = schema(), upgrade_settings(settings)
    assert is_dataclass(config)
    for name in settings.keys() & {field.name for field in fields(config)}:
        if is_dataclass(section := getattr(config, name)):
            known = (settings[name] or {}).keys() & vars(section).keys()
            vars(section).update({key: settings[name][key] for key in known})
        else:
            setattr(config, name, settings[name])
    return config


def _read_own_training(checkpoint: Mapping[str, Any]) -> RunState:
    """Return the state of a module that the user's own Trainer saved, as that of a probe of it."""
    described, weights = checkpoint[DESCRIPTION], checkpoint["state_dict"]
    spec, classifier = EncoderSpec(**described["encoder"]), checkpoint.get("classifier")
    names = {class_path(method): name for name, method in METHODS.items()}
    names[class_path(MaskedText)] = "masked"
    method = {"name": "simclr" if spec.image_size else "quick_thoughts"}
    if classifier is None:
        options = {k: v for k, v in checkpoint["hyper_parameters"].items() if k != "optimizer"}
        method = options | {"name": names.get(described["class"], described["class"])}
    config = PretrainConfig(method=method, encoder=spec.name, encoder_args=dict(spec.args))
    config = replace(config, stem=spec.stem, views=config.views.for_size(spec.image_size))
    step, trained = checkpoint["global_step"], described["trains_encoder"]
    # Nothing tells whether its first weights were random, or what its loader held.
    stage = Stage(step * trained, checkpoint["warmup_steps"], True, True, has_baseline=trained)
    head = None if classifier else without_encoder(weights)
    unknown = "the training under your own Trainer"
    return RunState(
        ProbeConfig(),
        spec,
        SplitRecord.from_state_dict(described["split"]),
        checkpoint.get("classes", []),
        fingerprint="",
        pretraining=Pretraining(replace(config, image_size=spec.image_size), stage, head, unknown),
        run_id=described["id"],
        step=step,
        weights=weights,
        classifier=classifier and LinearHead(**classifier),
    )


def _read_ancestry(stored: Mapping[str, Any]) -> Ancestry:
    split = SplitRecord.from_state_dict(stored["split"])
    return Ancestry(split, stored["outside"], stored["origin"])


def _read_pretraining(stored: Mapping[str, Any]) -> Pretraining:
    return Pretraining(
        restore_config(PretrainConfig, stored["config"]),
        Stage(**stored["stage"]),
        stored["state_dict"],
        (stored.get("ancestry") or {}).get("outside"),
        stored.get("default_optimizer", False),
    ).completed()


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            # torch writes a checksum for each tensor, unless told not to, but never reads one.
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    if member.CRC:
                        archive.read(member)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive or pickle can fail in any way
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            kept = [*History(path).files().values()] if path.name == CHECKPOINT else []
            advice = f"Use the one before it, {kept[-1]}" if kept else "Use another copy"
            raise Damaged(f"{path} is damaged, or is not a checkpoint. {advice}.") from error
