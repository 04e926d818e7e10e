"""A run on disk."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from crl_lightning.config.schema import FinetuneConfig, ProbeConfig
from crl_lightning.data.indexing.data_index import DataIndex, Rules, open_index
from crl_lightning.errors import UserError, require
from crl_lightning.networks import Encoder
from crl_lightning.reporting.record import SUMMARY
from crl_lightning.runs.checkpoint import CHECKPOINT, read_state
from crl_lightning.runs.source import ModelSource
from crl_lightning.runs.state import RunState


class Classifier(NamedTuple):
    """A layer from features to logits, and the names of its outputs."""

    head: nn.Linear
    classes: list[str]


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
    def finished(self) -> bool:
        """Whether the run has written its final values."""
        return (self.path / SUMMARY).exists()

    @property
    def summary(self) -> dict[str, Any]:
        """The final values, by metric name."""
        require(self.finished, f"{self.path} has not finished: it has no {SUMMARY}.")
        return json.loads((self.path / SUMMARY).read_bytes())

    @cached_property
    def state(self) -> RunState:
        """All that the checkpoint says."""
        path = self.checkpoint_path
        require(
            path.exists() or not self.finished or path.name != CHECKPOINT,
            f"{self.path} holds results, but no {CHECKPOINT} with an encoder. Give a run.",
        )
        require(path.exists(), f"{path} does not exist. Give the --out folder of an earlier run.")
        self._version = _file_version(path)
        return read_state(path)

    @property
    def replaced(self) -> bool:
        """Whether the latest checkpoint is another file than the one that `state` was read from."""
        latest = self.path / CHECKPOINT
        return not latest.exists() or _file_version(latest) != self._version

    @property
    def classifier(self) -> Classifier | None:
        """The classifier of a probe or a fine-tuning. A pretraining keeps none."""
        if (stored := self.state.classifier) is None:
            return None
        classes, width = stored.weight.shape
        head = nn.Linear(width, classes, device="meta")
        head.load_state_dict(stored._asdict(), assign=True)
        return Classifier(head.requires_grad_(False), self.state.classes)

    def encoder(self, backbone: nn.Module | None = None) -> Encoder:
        """Return the trained encoder, in eval mode.

        A module that was passed to `pretrain` as an object, and that its class alone does not
        rebuild, is given again as `backbone`. Its weights are neither used nor changed.
        """
        return self.source(backbone).encoders().trained

    def source(self, backbone: nn.Module | None = None) -> ModelSource:
        """Return this run as the start of another command. See `encoder` for `backbone`."""
        return ModelSource.of_run(self.state, self.path, self.finished, backbone)

    def unsearched_data(self, besides: str = "") -> list[DataIndex]:
        """Return the data that it trained on without storing signatures, if that is still there."""
        state, before = self.state, self.state.history().config
        if state.split.searched:
            return []
        names = {state.config.data, before.data, before.labeled}
        names |= {state.config.unlabeled if isinstance(state.config, FinetuneConfig) else None}
        data_indexes = []
        for name in sorted(n for n in names if n and n != besides and os.path.exists(n)):
            with suppress(UserError, OSError):
                data_indexes.append(
                    open_index(name, rules=Rules(state.config.encoding, True, None))
                )
        return data_indexes


class UnsavedRun(Run):
    """An encoder that no run has trained, for the commands that read a run. It has no folder."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self.path = self.checkpoint_path = Path(source.name)
        weights = {f"encoder.{name}": value for name, value in source.weights.items()}
        described = ProbeConfig(), source.spec, source.split
        self.state = RunState(*described, [], "", pretraining=source.pretraining, weights=weights)

    def source(self, backbone: nn.Module | None = None) -> ModelSource:
        return self._source


def _file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
