"""A run on disk, and the format of its checkpoint."""

import copy
import json
import os
import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from crl_lightning.data.record import SplitRecord
from crl_lightning.errors import UserError, require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT
from crl_lightning.networks import Encoder, build_encoder
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.reporting.record import SUMMARY
from crl_lightning.workflows.formats import FORMAT_VERSION, upgrade

PRETRAINED = "the pretrained start"
CHECKPOINT = "last.ckpt"
OBJECT_CURE = "Pass the same kind of module as encoder= in the Python API."
_ENCODER_PREFIX = "encoder."


class Encoders(NamedTuple):
    """A run's encoder, and the same before its first step."""

    trained: Encoder
    untrained: Encoder


class Stage(NamedTuple):
    """How far a pretraining has come."""

    step: int
    warmup_steps: int
    finished: bool


def outside_part(config: Mapping[str, Any]) -> str | None:
    """The part of a pretraining that brings trained weights or, as the user's own code, may."""
    if is_pretrained(config["encoder"]):
        return PRETRAINED
    if is_class_path(config["encoder"]):
        return "the encoder that you supplied"
    return "the method that you supplied" if "." in config["method"]["name"] else None


def misfit(error: RuntimeError) -> str:
    """The first thing that `load_state_dict` found wrong."""
    return str(error).splitlines()[1].strip()[:200]


def describe_encoder(untrained: Encoder, name: str, stem: str | None, args: Any) -> dict[str, Any]:
    """A checkpoint's `encoder` entry: how to rebuild the network, and where it started."""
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
        self.checkpoint_path = path if path.is_file() else path / CHECKPOINT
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
        require(path.exists(), f"{path} does not exist. Give the --out folder of an earlier run.")
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, LookupError, OSError, pickle.UnpicklingError) as error:
            raise UserError(
                f"{path} is damaged, or is not a checkpoint. Use another copy."
            ) from error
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
    def split(self) -> SplitRecord:
        """What was held out and what was trained on."""
        return SplitRecord.from_state_dict(self.checkpoint["split"])

    @property
    def pretraining(self) -> dict[str, Any]:
        """The pretraining behind this run: its config, stage, and weights outside the encoder."""
        if "pretraining" in self.checkpoint:
            return self.checkpoint["pretraining"]
        state = self.checkpoint["state_dict"]
        head = {key: value for key, value in state.items() if not key.startswith(_ENCODER_PREFIX)}
        steps = self.checkpoint["global_step"], self.checkpoint.get("warmup_steps", 0)
        stage = Stage(*steps, finished=(self.path / SUMMARY).exists())
        return {"config": self.checkpoint["config"], "stage": stage._asdict(), "state_dict": head}

    @property
    def stage(self) -> Stage:
        """How far the pretraining had come."""
        stage = self.pretraining.get("stage")
        return Stage(**stage) if stage else Stage(1, 0, True)  # a probe that did not record it

    @property
    def outside(self) -> str | None:
        """The part of the pretraining whose history is unknown, if any."""
        return outside_part(self.pretraining["config"])

    @property
    def labeled_data(self) -> str:
        """The images that this run was scored on."""
        config = self.checkpoint["config"]
        return config.get("labeled") or config["data"]

    def encoder(self, backbone: nn.Module | None = None) -> Encoder:
        """The trained encoder, in eval mode. See `encoders` for `backbone`."""
        return self.encoders(backbone).trained

    def encoders(self, backbone: nn.Module | None = None) -> Encoders:
        """The trained and the untrained encoder, in eval mode.

        A module that was passed to `pretrain` as an object, and that its class alone does not
        rebuild, is given again as `backbone`. Its weights are neither used nor changed.
        """
        spec = self.checkpoint["encoder"]
        name, cure = spec["name"].removeprefix(OBJECT), OBJECT_CURE
        if backbone is not None:
            untrained = Encoder(copy.deepcopy(backbone), spec["image_size"])
        else:
            try:
                untrained = build_encoder(name, spec["image_size"], spec["stem"], spec["args"])
            except UserError as error:
                cause = f"{name} does not rebuild it" if name != spec["name"] else error
                raise UserError(
                    f"Cannot load the encoder of {self.path}: {cause}\n{cure}"
                ) from error
        trained = copy.deepcopy(untrained)
        state = {
            key.removeprefix(_ENCODER_PREFIX): value
            for key, value in self.checkpoint["state_dict"].items()
            if key.startswith(_ENCODER_PREFIX)
        }
        try:
            untrained.load_state_dict(spec["untrained"])
            trained.load_state_dict(state)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.path} do not fit the encoder: {misfit(error)}\n{cure}"
            ) from error
        # Weights also fit a module built with, say, another activation.
        stored = spec["test_output"]
        require(
            (untrained.test_output() - stored).norm() <= 1e-3 * stored.norm(),
            f"{name} does not compute what it did when {self.path} was trained.\n{cure}",
        )
        trained.split = untrained.split = self.split
        return Encoders(trained.eval(), untrained.eval())
