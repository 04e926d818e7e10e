"""Distilling a classifier (Hinton et al., 2015), as the unlabelled loss of a fine-tuning."""

from typing import Any, cast

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data import Corpus, PretrainDataModule, ViewBatch
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.methods.base import Method
from crl_lightning.methods.student import Student
from crl_lightning.networks import Encoder


class SoftLabels(Student):
    """The divergence of a classifier's predictions from a teacher's. Use it in `Regularized`.

    Args:
        encoder: The classifier's encoder.
        method: A method of the same encoder, whose loss is added, and whose batches are used.
    """

    def __init__(self, encoder: Encoder, method: Method | None = None) -> None:
        super().__init__(encoder)
        self.method = method
        if method is not None:
            self.ignored_settings = method.ignored_settings
            self.has_networks_to_compile = method.has_networks_to_compile

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        if self.method is not None:
            return self.method.datamodule(corpus, **options)
        return super().datamodule(corpus, **options)

    def targets_from(self, features: Tensor) -> Tensor:
        return F.linear(features, *cast(LinearHead, self.teacher.head)).softmax(dim=1)

    def prepare_loss(self, data: PretrainDataModule, rows: np.ndarray, device: Device) -> None:
        super().prepare_loss(data, rows, device)
        if self.method is not None:
            self.method.prepare_loss(data, rows, device)

    def batch_loss(self, batch: ViewBatch) -> Tensor:
        logits = self.trainer.lightning_module(self.views_of(batch)[0])
        loss = F.kl_div(logits.log_softmax(dim=1), self.targets_of(batch), reduction="batchmean")
        return loss if self.method is None else loss + self.method.loss_of(batch)

    def on_train_batch_start(self, batch: ViewBatch, batch_idx: int) -> int | None:
        return self.method.on_train_batch_start(batch, batch_idx) if self.method else None

    def on_train_batch_end(self, outputs: Any, batch: ViewBatch, batch_idx: int) -> None:
        if self.method is not None:
            self.method.on_train_batch_end(outputs, batch, batch_idx)
