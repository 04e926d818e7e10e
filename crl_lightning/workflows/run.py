"""A run on disk, and the format of its checkpoint."""

import copy
import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import nn

from crl_lightning.callbacks.history import History
from crl_lightning.data.catalog import Catalog, Rules, open_catalog
from crl_lightning.data.record import SplitRecord
from crl_lightning.errors import UserError, require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT
from crl_lightning.networks import Encoder, Stem, build_encoder
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.networks.text.models import NEW_HEAD
from crl_lightning.reporting.record import SUMMARY
from crl_lightning.workflows.caller import keeping_global_state
from crl_lightning.workflows.formats import FORMAT_VERSION, upgrade

CHECKPOINT = "last.ckpt"
OBJECT_CURE = "Pass the same kind of module as encoder= in the Python API."
_ENCODER_PREFIX = "encoder."


class Encoders(NamedTuple):
    """A run's encoder, and the same before its first step."""

    trained: Encoder
    untrained: Encoder


class Classifier(NamedTuple):
    """A layer from features to logits, and the names of its outputs."""

    head: nn.Linear
    classes: list[str]


class Stage(NamedTuple):
    """How far a pretraining has come."""

    step: int
    warmup_steps: int
    finished: bool
    warm: bool = False  # whether it started from trained weights
    has_baseline: bool = True  # whether its first weights are known


class Damaged(UserError):
    """A checkpoint that cannot be read."""


def starts_warm(config: Mapping[str, Any]) -> bool:
    """Whether a pretraining's first weights are trained ones."""
    return bool(config.get("init_from")) or is_pretrained(config["encoder"])


def outside_part(pretraining: Mapping[str, Any]) -> str | None:
    """The part of a pretraining that brings trained weights or, as the user's own code, may."""
    config = pretraining["config"]
    if inherited := (pretraining.get("ancestry") or {}).get("outside"):
        return inherited
    if is_pretrained(config["encoder"]):
        return "the pretrained start"
    if is_class_path(config["encoder"]):
        return "the encoder that you supplied"
    return "the method that you supplied" if "." in config["method"]["name"] else None


def misfit(error: RuntimeError) -> str:
    """The first thing that `load_state_dict` found wrong."""
    return str(error).splitlines()[1].strip()[:200]


def describe_encoder(untrained: Encoder, name: str, stem: str | None, args: Any) -> dict[str, Any]:
    """A checkpoint's `encoder` entry: how to rebuild the network, and where it started."""
    name, args = untrained.describe(name, args)
    if model := library_model(name):
        name, args = model.without_weights(args)
    return {
        "name": name,
        "image_size": untrained.image_size,
        "stem": stem,
        "args": plain(args),
        "untrained": copy.deepcopy(untrained.state_dict()),
        "test_output": untrained.test_output(),
    }


class Run:
    """A run's folder, or a checkpoint from one. Nothing is read until it is asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(os.path.abspath(os.path.expanduser(path)))
        is_file = path.is_file() or (path.suffix == ".ckpt" and not path.is_dir())
        self.checkpoint_path = path if is_file else path / CHECKPOINT
        self.path = self.checkpoint_path.parent

    def __fspath__(self) -> str:
        return str(self.path if self.checkpoint_path.name == CHECKPOINT else self.checkpoint_path)

    def __repr__(self) -> str:
        return f"Run({os.fspath(self)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """The final values."""
        require(
            (self.path / SUMMARY).exists(), f"{self.path} has not finished: it has no {SUMMARY}."
        )
        return json.loads((self.path / SUMMARY).read_bytes())

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """The checkpoint, loaded without running any code from it."""
        path = self.checkpoint_path
        require(
            path.exists() or not self._finished or path.name != CHECKPOINT,
            f"{self.path} holds results, but no {CHECKPOINT} with an encoder. Give a run.",
        )
        require(path.exists(), f"{path} does not exist. Give the --out folder of an earlier run.")
        with path.open("rb") as file:
            self._version = _version(os.fstat(file.fileno()))
            try:
                _check_sums(file)
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # a damaged archive or pickle can fail in any way
                if isinstance(error, MemoryError) or "allocate memory" in str(error):
                    raise
                kept = [*History(path).files().values()] if path.name == CHECKPOINT else []
                cure = f"Use the one before it, {kept[-1]}" if kept else "Use another copy"
                raise Damaged(f"{path} is damaged, or is not a checkpoint. {cure}.") from error
        require(
            isinstance(checkpoint, dict) and "format_version" in checkpoint,
            f"{path} was not written by crl. Give the --out folder of an earlier run.",
        )
        require(
            checkpoint["format_version"] <= FORMAT_VERSION,
            f"{path} has format {checkpoint['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade crl_lightning.",
        )
        return upgrade(checkpoint)

    @property
    def replaced(self) -> bool:
        """Whether the file has changed since `checkpoint` was read."""
        latest = self.path / CHECKPOINT
        return not latest.exists() or _version(latest.stat()) != self._version

    @property
    def origin(self) -> str:
        """Which run this is, and at which step, wherever its files are."""
        return f"{self.checkpoint['run_id']}/{self.checkpoint['global_step']}"

    def forget(self) -> None:
        """Free the memory of `checkpoint`."""
        vars(self).pop("checkpoint", None)

    @property
    def reads_literally(self) -> bool:
        """Whether it began by the rules of format 5 for folders and tables, and must go on so."""
        return bool(self.checkpoint["literal_layouts"])

    @property
    def knew_copies_by_bytes(self) -> bool:
        """Whether it compared no pixels, as in format 1, and must go on so."""
        split = self.checkpoint["split"]
        return torch.equal(split["pictures"], split["hashes"])

    @property
    def split(self) -> SplitRecord:
        """What was held out and what was trained on."""
        return SplitRecord.from_state_dict(self.checkpoint["split"])

    def unsearched_data(self, besides: str = "") -> list[Catalog]:
        """Return what it trained on without storing signatures, as far as that is still there."""
        if self.split.searched:
            return []
        configs = self.checkpoint.get("config", {}), self.pretraining["config"]
        names = {config.get(key) for config in configs for key in ("data", "labeled", "unlabeled")}
        catalogs = []
        for name in sorted(filter(os.path.exists, names - {None, besides})):
            with suppress(UserError, OSError):
                catalogs.append(open_catalog(name, rules=Rules(self.encoding, True, None)))
        return catalogs

    @property
    def pretraining(self) -> dict[str, Any]:
        """The pretraining behind this run: its config, stage, and weights outside the encoder."""
        if self.checkpoint["command"] == "finetune":  # it goes on from its start, with no head
            before, step = self.checkpoint["pretraining"], self.checkpoint["global_step"]
            warm = bool(self._stage(before).step or self._stage(before).warm)
            stage = Stage(step, self.checkpoint["warmup_steps"], self._finished, warm)
            return before | {"stage": stage._asdict(), "state_dict": None}
        if "pretraining" in self.checkpoint:
            return self.checkpoint["pretraining"]
        state = self.checkpoint["state_dict"]
        head = {key: value for key, value in state.items() if not key.startswith(_ENCODER_PREFIX)}
        steps = self.checkpoint["global_step"], self.checkpoint.get("warmup_steps", 0)
        stage = Stage(*steps, finished=self._finished)
        ancestry = self.checkpoint.get("ancestry")
        return {
            "config": self.checkpoint["config"],
            "default_optimizer": self.checkpoint.get("default_optimizer", False),
            "stage": stage._asdict(),
            "state_dict": head,
            "ancestry": ancestry and {"outside": ancestry["outside"]},
        }

    @property
    def method(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings of its latest method, and any weights of that outside the encoder."""
        config, state = self.checkpoint.get("config", {}), self.checkpoint["state_dict"]
        if not config.get("unlabeled"):
            return self.pretraining["config"]["method"], self.pretraining["state_dict"] or {}
        own = {k.removeprefix("method."): v for k, v in state.items() if k.startswith("method.")}
        return config["method"], {k: v for k, v in own.items() if not k.startswith(_ENCODER_PREFIX)}

    @property
    def stage(self) -> Stage:
        """How far the pretraining had come."""
        return self._stage(self.pretraining)

    @staticmethod
    def _stage(pretraining: Mapping[str, Any]) -> Stage:
        stored = pretraining.get("stage")
        stage = Stage(**stored) if stored else Stage(1, 0, True)  # a probe that did not record it
        return stage._replace(warm=stage.warm or starts_warm(pretraining["config"]))

    @property
    def _finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def as_parent(self) -> dict[str, Any]:
        """What a run that starts from this one keeps of it, so that it resumes without."""
        return {"split": self.checkpoint["split"], "outside": self.outside, "origin": self.origin}

    @property
    def outside(self) -> str | None:
        """The part of the pretraining whose history is unknown, if any."""
        return outside_part(self.pretraining)

    @property
    def labeled_data(self) -> str:
        """The images that this run was scored on."""
        config = self.checkpoint["config"]
        return config.get("labeled") or config["data"]

    @property
    def encoding(self) -> str | None:
        """That of the text files that it read."""
        return self.checkpoint.get("config", {}).get("encoding")

    @property
    def classifier(self) -> Classifier | None:
        """That of a probe or a fine-tuning. A pretraining keeps none."""
        if (state := self.checkpoint.get("classifier")) is None:
            return None
        classes, width = state["weight"].shape
        head = nn.Linear(width, classes, device="meta")
        head.load_state_dict(state, assign=True)
        return Classifier(head.requires_grad_(False), self.checkpoint["classes"])

    def encoder(self, backbone: nn.Module | None = None) -> Encoder:
        """The trained encoder, in eval mode. See `encoders` for `backbone`."""
        return self.encoders(backbone).trained

    def encoders(self, backbone: nn.Module | None = None) -> Encoders:
        """The trained and the untrained encoder, in eval mode.

        A module that was passed to `pretrain` as an object, and that its class alone does not
        rebuild, is given again as `backbone`. Its weights are neither used nor changed.
        """
        untrained = self.start(backbone)
        trained = self._loaded(copy.deepcopy(untrained), self._trained_weights(), OBJECT_CURE)
        trained.split = untrained.split = self.split
        return Encoders(trained.eval(), untrained.eval())

    @keeping_global_state()
    def start(self, backbone: nn.Module | None = None) -> Encoder:
        """The encoder before the run's first step, ready to train."""
        spec = self.checkpoint["encoder"]
        built = self._built(backbone, spec["image_size"], spec["stem"], spec["args"])
        encoder, stored = self._loaded(built, spec["untrained"], OBJECT_CURE), spec["test_output"]
        # Weights also fit a module built with, say, another activation.
        require(
            (encoder.test_output() - stored).norm() <= 1e-3 * stored.norm(),
            f"{spec['name'].removeprefix(OBJECT)} does not compute what it did when {self.path} "
            f"was trained.\n{OBJECT_CURE}",
        )
        return encoder

    def continued(
        self,
        backbone: nn.Module | None,
        size: int | None,
        stem: Stem | None,
        args: Mapping[str, Any],
    ) -> tuple[Encoder, dict[str, Any]]:
        """The trained encoder, ready to train with these settings, and a new run's entry."""
        self.start(backbone)  # which checks that the class is still the same
        spec, cure = self.checkpoint["encoder"], "Keep its image_size, stem and encoder_args."
        stem, args = stem or spec["stem"], {**spec["args"], **args}
        if NEW_HEAD in args and self.method[0]["name"] == "masked" and self.stage.step:
            del args[NEW_HEAD]  # this run has trained it
        built = self._built(backbone, size or spec["image_size"], stem, args)
        encoder = self._loaded(built, self._trained_weights(), cure)
        return encoder, describe_encoder(encoder, spec["name"], stem, args)

    def _trained_weights(self) -> dict[str, Any]:
        return {
            key.removeprefix(_ENCODER_PREFIX): value
            for key, value in self.checkpoint["state_dict"].items()
            if key.startswith(_ENCODER_PREFIX)
        }

    def _built(
        self, backbone: nn.Module | None, size: int, stem: Stem | None, args: Mapping[str, Any]
    ) -> Encoder:
        if backbone is not None:
            return Encoder(copy.deepcopy(backbone), size).train()
        stored = self.checkpoint["encoder"]["name"]
        name = stored.removeprefix(OBJECT)
        try:  # published weights have no stem setting, and the usual stem at any size
            return build_encoder(name, size, stem or "standard", args)
        except UserError as error:
            cause = f"{name} does not rebuild it" if name != stored else error
            raise UserError(
                f"Cannot load the encoder of {self.path}: {cause}\n{OBJECT_CURE}"
            ) from error

    def _loaded(self, encoder: Encoder, weights: Mapping[str, Any], cure: str) -> Encoder:
        try:
            encoder.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.path} do not fit the encoder: {misfit(error)}\n{cure}"
            ) from error
        return encoder


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_sums(file: IO[bytes]) -> None:
    """torch writes a checksum for each tensor, unless told not to, but never reads one."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.CRC:
                archive.read(member)
    file.seek(0)
