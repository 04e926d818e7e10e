"""A linear classifier on a frozen encoder."""

from typing import Any, Self

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from crl_lightning.data import LabeledDataModule
from crl_lightning.data.labeled import LabeledBatch
from crl_lightning.data.record import Role
from crl_lightning.distributed import copy_from_rank_zero
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.accuracy import probe_scores
from crl_lightning.evaluation.features import Features, collect, encode
from crl_lightning.evaluation.linear import LinearHead, LogisticRegression, choose_penalty
from crl_lightning.networks import Encoder


class LinearProbe(pl.LightningModule):
    """Use with a `LabeledDataModule`. `fit` encodes each image once, solves for the head and stops.

    After `fit` and `test`, `train_features` and `test_features` hold what was encoded.

    Args:
        encoder: Frozen in place: no gradients, and always in eval mode.
        num_classes: The number of classes.
        penalty: The L2 penalty on standardised features; by default chosen on the monitoring split.
    """

    train_features: Features
    test_features: Features
    fitted_penalty: Tensor

    def __init__(self, encoder: Encoder, num_classes: int, penalty: float | None = None) -> None:
        super().__init__()
        require(penalty is None or penalty > 0, f"The penalty is {penalty}; use a positive number.")
        self.penalty = None if penalty is None else float(penalty)
        self.save_hyperparameters(
            {"num_classes": int(num_classes), "penalty": self.penalty}, logger=False
        )
        self.automatic_optimization = False
        self.encoder = encoder.requires_grad_(False).eval()
        self.head = nn.Linear(encoder.width, num_classes)
        self.register_buffer("fitted_penalty", torch.tensor(0.0))
        self.classes: list[str] = []
        self._batches: list[Features] = []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Images [N, 3, S, S] in [0, 1] -> logits [N, classes]."""
        features = self.encoder(images)
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features.float())

    def configure_optimizers(self) -> Any:
        return []  # the head is solved for, not stepped

    def setup(self, stage: str) -> None:
        data = self._data()
        if self.encoder.split is not None:
            data.inherit(self.encoder.split)
        if stage == "fit":
            self.classes = data.classes
        require(self.classes, "The probe has not been fitted. Call Trainer.fit first.")
        require(
            data.classes == self.classes and len(data.classes) == self.head.out_features,
            f"The probe has {self.head.out_features} classes, {self.classes[:5]}, and the data "
            f"{len(data.classes)}, {data.classes[:5]}. Give both the same.",
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["classes"] = self.classes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.classes = checkpoint["classes"]

    def training_step(self, batch: LabeledBatch) -> None:
        self._batches.append(encode(self.encoder, batch).to("cpu"))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx + 1 == self.trainer.num_training_batches:
            self._solve()
            # Count the solution as a step, or checkpoint callbacks see nothing new to save.
            loop = self.trainer.fit_loop.epoch_loop.manual_optimization
            loop.optim_step_progress.increment_completed()
            self.trainer.should_stop = True

    def _data(self) -> LabeledDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, LabeledDataModule):
            raise UserError("LinearProbe needs a LabeledDataModule, which knows the splits.")
        return data

    def _solve(self) -> None:
        features = self._collect()
        roles = torch.from_numpy(self._data().corpus.roles)[features.rows]
        classes = self.head.out_features
        penalty = self.penalty or choose_penalty(
            features.select(roles == Role.TRAIN).to(self.device),
            features.select(roles != Role.TRAIN).to(self.device),
            classes,
        )
        self.train_features = features = features.select(roles != Role.VALIDATION)
        head = LogisticRegression(features.to(self.device), classes).solve(penalty)
        self.head.load_state_dict(head._asdict())
        self.fitted_penalty.fill_(penalty)
        copy_from_rank_zero([*self.head.parameters(), self.fitted_penalty])

    def test_step(self, batch: LabeledBatch) -> None:
        self.training_step(batch)

    def on_test_epoch_end(self) -> None:
        self.test_features = self._collect()
        head = LinearHead(self.head.weight, self.head.bias)
        self.log_dict(probe_scores(head, self.test_features), sync_dist=True)

    def _collect(self) -> Features:
        batches, self._batches = self._batches, []
        return collect(batches)
