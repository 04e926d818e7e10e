"""An encoder with a linear head: the base class of the linear probe and of fine-tuning."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.data import LabeledDataModule, SupervisedDataModule, ViewBatch
from crl_lightning.data.modules.labeled import LabeledBatch, rows_of_this_rank
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.accuracy import Answers
from crl_lightning.evaluation.extraction import Extraction
from crl_lightning.evaluation.features import Features, encode
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig


class Classifier(Trainable):
    """A classifier whose `test` logs accuracies under `name`, and keeps the `test_features`."""

    name: str
    test_features: Features
    label_smoothing = 0.0

    def __init__(
        self,
        encoder: Encoder,
        num_classes: int,
        optimizer: OptimizerConfig | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer)
        self.head = nn.Linear(encoder.width, num_classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # a random head's gradient would scramble the encoder
        self.classes: list[str] = []

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits [N, classes] of float32 features [N, D]."""
        return self.head(features)

    def linear_head(self) -> LinearHead:
        """Return one linear layer that computes `logits` as in eval mode."""
        return LinearHead(self.head.weight.detach(), self.head.bias.detach())

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [N, classes] of images [N, 3, S, S] in [0, 1]."""
        features = self.encoder(images)
        with torch.autocast(features.device.type, enabled=False):
            return self.logits(features.to(self.head.weight.dtype))

    def batch_loss(self, batch: ViewBatch) -> Tensor:
        """Return the mean cross-entropy of this process's views."""
        assert batch.labels is not None
        logits = self(self.views_of(batch).flatten(0, 1))
        return F.cross_entropy(logits, batch.labels, label_smoothing=self.label_smoothing)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        return self.logged(self.batch_loss(batch))

    def setup(self, stage: str) -> None:
        data, stepped = self.labeled_data, self.automatic_optimization
        if self.encoder.split is not None:
            data.inherit(self.encoder.split)
        if stage == "fit":
            wanted = SupervisedDataModule if stepped else LabeledDataModule
            require(
                isinstance(data, wanted),
                f"Fit this {type(self).__name__} with a {wanted.__name__}.",
            )
            self.classes = data.classes
        require(self.classes, "The classifier has not been fitted. Call Trainer.fit first.")
        require(
            data.classes == self.classes and len(data.classes) == self.head.out_features,
            f"The classifier has {self.head.out_features} classes, {self.classes[:5]}, and the "
            f"data {len(data.classes)}, {data.classes[:5]}. Give both the same.",
        )
        super().setup(stage)

    @property
    def labeled_data(self) -> LabeledDataModule | SupervisedDataModule:
        """The Trainer's DataModule, which must be one with labels."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, LabeledDataModule | SupervisedDataModule):
            raise UserError(
                f"{type(self).__name__} needs a LabeledDataModule or a SupervisedDataModule, "
                "which know the splits."
            )
        return data

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint |= {"classes": self.classes, "classifier": self.linear_head()._asdict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.classes = checkpoint["classes"]

    def on_test_epoch_start(self) -> None:
        count = rows_of_this_rank(self.trainer.test_dataloaders)
        self._extraction = Extraction(count, self.encoder.width)

    def test_step(self, batch: LabeledBatch) -> None:
        self._extraction.add(encode(self.encoder, batch))

    def on_test_epoch_end(self) -> None:
        self.test_features = vars(self).pop("_extraction").finish()
        answers = Answers.of(self.linear_head(), self.test_features)
        self.log_dict(answers.shares(self.name), sync_dist=True)
