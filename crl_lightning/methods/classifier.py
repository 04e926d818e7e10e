"""An encoder with a linear head: what the probe and fine-tuning share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.data import LabeledDataModule, SupervisedDataModule
from crl_lightning.data.labeled import LabeledBatch, rows_of_this_rank
from crl_lightning.data.pretraining import tensor_of
from crl_lightning.data.supervised import LabeledViews
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.accuracy import Answers
from crl_lightning.evaluation.extraction import Extraction
from crl_lightning.evaluation.features import Features, encode
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig


class Classifier(Trainable):
    """`test` logs the accuracies under `name`, and leaves what it encoded in `test_features`."""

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
        """float32 [N, D] -> [N, classes]."""
        return self.head(features)

    def linear_head(self) -> LinearHead:
        """`logits` in eval mode, as one layer."""
        return LinearHead(self.head.weight.detach(), self.head.bias.detach())

    def forward(self, images: Tensor) -> Tensor:
        """Images [N, 3, S, S] in [0, 1] -> logits [N, classes]."""
        features = self.encoder(images)
        with torch.autocast(features.device.type, enabled=False):
            return self.logits(features.to(self.head.weight.dtype))

    def compute_loss(self, batch: LabeledViews) -> Tensor:
        """The mean cross-entropy of this rank's views."""
        logits = self(tensor_of(batch.views, self.reads_views).flatten(0, 1))
        labels = to_device(batch.labels, logits.device)
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def training_step(self, batch: Any) -> Tensor | None:
        return self.logged(self.compute_loss(batch))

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
        """The DataModule in use."""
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
