"""Feature distillation: the student predicts the direction of a teacher's centred features."""

from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.augment import ViewsConfig
from crl_lightning.data import Corpus, PretrainDataModule, ViewBatch
from crl_lightning.data.sampling.positives import distinct_rows
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.teachers import EncoderTeacher, Teacher
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import PublishedDefaults
from crl_lightning.methods.student import Student
from crl_lightning.networks import Encoder, TextSpec
from crl_lightning.networks.text.spec import PAD
from crl_lightning.optim import OptimizerConfig

_CENTERED_ON = 1024  # examples
_STUDENT_SIZE, _STUDENT_VIEW, _LIVE_CHUNK = 48, 32, 256


class Distill(Student):
    """A linear head predicts a teacher's features, and the loss is one minus the cosine.

    Args:
        encoder: The student.
        optimizer: The optimiser and its schedule.
        teacher: A pretrained encoder's name, a run, or an .npz file of embeddings with paths.
        teacher_size: The teacher's image size; by default its run's, or one that suits the data.
        live: Whether the teacher runs at every step, on the student's views. By default it runs
            once for each input, and its features are cached.
        sync_batchnorm: Whether BatchNorm uses the global batch of all processes.
    """

    norm_limit = 1.0
    default_optimizer: ClassVar[dict[str, Any]] = {"name": "muon"}
    published = PublishedDefaults("all", brief=False, slower=4, freeze_batchnorm=False)

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        teacher: str | None = None,
        teacher_size: int | None = None,
        live: bool = False,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, sync_batchnorm=sync_batchnorm)
        self.save_hyperparameters(ignore="encoder", logger=False)
        self.live, self._view_size = live, encoder.image_size
        self.head: nn.Module = _Head(encoder.width, 1)

    @classmethod
    def default_network(cls, image_size: int, accelerator: str) -> dict[str, Any]:
        if accelerator != "cpu":
            return {}
        small = {"encoder": "wide_cnn", "image_size": min(image_size, _STUDENT_SIZE)}
        return small | ({"views": {"size": _STUDENT_VIEW}} if image_size >= _STUDENT_SIZE else {})

    def learn_from(self, teacher: Teacher) -> None:
        require(
            not self.live or isinstance(teacher, EncoderTeacher),
            "--method.live needs a teacher that can run, and not a file of embeddings.",
        )
        super().learn_from(teacher)
        if self.head.out_features != teacher.width:
            self.head = _Head(self.encoder.width, teacher.width)

    @property
    def _live_teacher(self) -> Encoder:
        return cast(EncoderTeacher, self.teacher).encoder

    @property
    def reads_views(self) -> bool:
        return self.live or super().reads_views

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        if self.live and self.encoder.image_size:  # views get the detail that the teacher can use
            views = options.get("views") or ViewsConfig()
            self._view_size = views.side(self.encoder.image_size)
            self.encoder.check_view_size(views.size)
            detail = min(self._live_teacher.image_size, corpus.data.images.typical_side())
            options |= {"views": replace(views, size=None), "form": None}
            options["image_size"] = max(self._view_size, detail)
        return super().datamodule(corpus, **options)

    def prepare_loss(self, data: PretrainDataModule, rows: np.ndarray, device: Device) -> None:
        sample = np.unique(distinct_rows(data.corpus.data, rows, _CENTERED_ON))
        self._center = (
            self.teacher.features(data.corpus.data, sample, device).whole().values.mean(0)
        )
        if self.live:
            self._live_teacher.to(device.device).chunk_size = _LIVE_CHUNK
            self._center = self._center.to(device.device)
        else:
            super().prepare_loss(data, rows, device)

    def targets_from(self, features: Tensor) -> Tensor:
        return F.normalize(features.float() - self._center)

    def project(self, features: Tensor) -> Tensor:
        return loss_space(self.head(features), normalize=True)

    def batch_loss(self, batch: ViewBatch) -> Tensor:
        views = self.views_of(batch)[0]
        if self.live:
            with torch.no_grad():
                targets = self.targets_from(self._live_teacher(self._for_teacher(batch)))
            views = _resized(views, self._view_size) if self._view_size else views
        else:
            targets = self.targets_of(batch)
        return 1 - (self.project(self.encoder(views)) * targets).sum(dim=1).mean()

    def _for_teacher(self, batch: ViewBatch) -> Tensor:
        if size := self._live_teacher.image_size:
            return _resized(to_device(batch.views[0], batch.device), size)
        ours, theirs = (cast(TextSpec, each.form) for each in (self.encoder, self._live_teacher))
        texts = [ours.decode(ids) for ids in batch.encoder_input[0].tolist()]
        rows = [torch.tensor(ids, dtype=torch.long) for ids in theirs.encode(texts)]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


class _Head(nn.Linear):
    """Takes the width of the weights that it loads, so that a run opens without its teacher."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_load_state_dict_pre_hook(_Head.resize)

    def resize(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if len(bias := state.get(f"{prefix}bias", self.bias)) != self.out_features:
            self.out_features, self.bias = len(bias), nn.Parameter(torch.empty_like(bias))
            self.weight = nn.Parameter(bias.new_empty(len(bias), self.in_features))


def _resized(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=images.shape[-1] > size)
