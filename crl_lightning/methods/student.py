"""The base class of the methods that learn from a teacher."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data import Corpus, PretrainDataModule, ViewBatch
from crl_lightning.data.decoding.on_disk import allocate
from crl_lightning.data.modules.supervised import COLORS_KEPT
from crl_lightning.data.text.view_loader import TextLoader
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.teachers import Teacher
from crl_lightning.methods.base import Method, TextDefaults

_ROWS_AT_ONCE = 2**16


class Student(Method):
    """Looks up what a teacher made of each input. Call `learn_from` before fitting.

    A subclass defines `targets_from` and `batch_loss`.
    """

    views_per_image = 1
    # The teacher saw the whole image as it is, so a view must stay close to that.
    default_views: ClassVar[dict[str, Any]] = COLORS_KEPT | {"crop_scale": (0.5, 1.0)}
    text_defaults = TextDefaults("bag", epochs=20)
    _teacher: Teacher | None = None

    @property
    def teacher(self) -> Teacher:
        """The teacher. It is no submodule, so checkpoints do not hold it."""
        if self._teacher is None:
            raise UserError(f"{type(self).__name__} has no teacher. Call its learn_from first.")
        return self._teacher

    def learn_from(self, teacher: Teacher) -> None:
        """Take the teacher."""
        self._teacher = teacher

    def start_facts(self) -> dict[str, str]:
        return super().start_facts() | {"teacher": str(self.teacher)}

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        data = corpus.data
        if len(missing := self.teacher.lacks(data, corpus.pretrain_rows)):
            raise UserError(
                f"{self.teacher.name} has no embedding for {len(missing):,} of the training "
                f"inputs, such as {data.inputs.name(missing[0])}. Make it "
                "from the same files, in the same place."
            )
        return super().datamodule(corpus, **options)

    def targets_from(self, features: Tensor) -> Tensor:
        """Return what the student should predict, given the teacher's features [N, D]."""
        raise NotImplementedError

    def prepare_loss(self, data: PretrainDataModule, rows: np.ndarray, device: Device) -> None:
        features = self.teacher.features(data.corpus.data, rows, device)
        width = self.targets_from(torch.ones(1, self.teacher.width)).shape[1]
        self._targets = allocate(len(data.corpus.data), width, device.device, torch.float16)
        self._targets.zero_()
        for places in torch.arange(len(features.rows)).split(_ROWS_AT_ONCE):
            part = features.select(places).whole()
            self._targets[part.rows] = self.targets_from(part.values).to(self._targets)
        self._documents: Tensor | None = None
        if isinstance(loader := data.view_loader, TextLoader):  # whose rows are parts of documents
            counts = torch.from_numpy(np.diff(loader.firsts))
            self._documents = torch.repeat_interleave(counts).to(self._targets.device)

    def targets_of(self, batch: ViewBatch) -> Tensor:
        """Return the targets [N, K] of the batch's first views."""
        require(batch.rows is not None, "A cached teacher needs one of this package's DataModules.")
        assert batch.rows is not None
        rows = batch.rows[0].to(self._targets.device)
        rows = rows if self._documents is None else self._documents[rows]
        return to_device(self._targets[rows], batch.device).float()

    def teardown(self, stage: str) -> None:
        vars(self).pop("_targets", None)
        super().teardown(stage)
