"""What every pretraining method shares: an encoder, an optimiser and synchronised BatchNorm."""

import logging
import math
from typing import Any, ClassVar

import pytorch_lightning as pl
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from crl_lightning.data import Corpus, PretrainDataModule, UnlabeledDataModule
from crl_lightning.data.pretraining import HostViews
from crl_lightning.errors import require
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.files import plain
from crl_lightning.losses import LossName
from crl_lightning.networks import Encoder
from crl_lightning.networks.encoder import batch_norms
from crl_lightning.optim import (
    REFERENCE_BATCH_SIZE,
    OptimizerConfig,
    build_optimizer,
    warmup_cosine,
    warmup_length,
)

log = logging.getLogger(__name__)


class Method(pl.LightningModule):
    """A subclass defines `compute_loss`, and `project` if the loss has a space of its own.

    Its constructor takes `encoder` and `optimizer`; the other arguments become `--method.*` flags.
    """

    datamodule_class: ClassVar[type[PretrainDataModule]] = UnlabeledDataModule
    loss: LossName = "logistic"
    norm_limit: float | None = None  # the longest that `project` can return, if that is known
    warmup_steps: int = 0

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | dict[str, Any] | None = None,
        temperature: float = 1.0,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__()
        require(isinstance(encoder, Encoder), "Wrap the module first: Encoder(module, image_size).")
        require(temperature > 0, f"method.temperature is {temperature}; use a positive number.")
        self.encoder = encoder
        self.optimizer_config = (
            optimizer
            if isinstance(optimizer, OptimizerConfig)
            else OptimizerConfig(**optimizer or {})
        )
        self.temperature = float(temperature)
        self.sync_batchnorm = sync_batchnorm

    def compute_loss(self, views: Tensor) -> Tensor:
        """The mean loss of this rank's views, [slots, N, 3, S, S]."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        """Encoder features [N, D] -> the embeddings that the loss compares."""
        return features

    def contrast(self, batch_size: int, ranks: int) -> Contrast | None:
        """The negatives of the loss at this global batch, if it has any."""
        return None

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        """A DataModule that gives the batches `compute_loss` expects."""
        return self.datamodule_class(corpus, **options)

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def training_step(self, views: Tensor | HostViews) -> Tensor:
        loss = self.compute_loss(views.tensor if isinstance(views, HostViews) else views)
        # The workflows turn Lightning's logging off, and use `TrainingLog`.
        if self.trainer.log_every_n_steps:  # type: ignore[attr-defined]
            self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if (data := self.pretraining_data) is not None:
            record, earlier = data.corpus.record(pretrained=True), self.encoder.split
            self.encoder.split = record if earlier is None else record.after(earlier)
        if self.sync_batchnorm and self.trainer.world_size > 1:
            self._synchronize_batchnorm(self.trainer.strategy.root_device.type)

    @property
    def pretraining_data(self) -> PretrainDataModule | None:
        """The DataModule being fitted, unless the user brought a loader of their own."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, PretrainDataModule) else None

    def _synchronize_batchnorm(self, accelerator: str) -> None:
        # Statistics taken on one rank alone leak which views belong together.
        if accelerator == "cuda":
            # torch's own conversion would drop the activation inside timm's BatchNorm layers.
            from timm.layers import convert_sync_batchnorm

            for name, child in self.named_children():
                setattr(self, name, convert_sync_batchnorm(child))
        elif self.trainer.is_global_zero and any(layer.training for layer in batch_norms(self)):
            log.warning(
                "BatchNorm is not synchronised on CPU: each process normalises its own share of "
                "the batch, so the result differs from one process's."
            )

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        config, data = self.optimizer_config, self.pretraining_data
        require(
            data is not None or config.lr_scaling == "none",
            "The rate follows the global batch, which only this package's DataModules report. "
            'With your own loader, pass OptimizerConfig(lr=..., lr_scaling="none").',
        )
        batch_size = REFERENCE_BATCH_SIZE if data is None else data.batch_size
        steps = self.trainer.estimated_stepping_batches
        require(
            0 <= steps < math.inf, "The cosine schedule needs an end. Set max_epochs or max_steps."
        )
        batch_size *= self.trainer.accumulate_grad_batches
        # A fused step would undo fp16's scaling only after the gradient was measured and clipped.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        optimizer = build_optimizer(self, config, batch_size, fused=not scaled)
        scheduler = warmup_cosine(optimizer, int(steps), float(config.warmup))
        self.warmup_steps = warmup_length(int(steps), float(config.warmup))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **options: Any) -> None:
        super().configure_gradient_clipping(optimizer, *args, **options)
        if (limit := self.optimizer_config.clip_norm) is not None:
            nn.utils.clip_grad_norm_(self.parameters(), limit)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Resumed from an epoch's last batch, Lightning does not count the next epoch as begun. A
        # later checkpoint then looks like an epoch's end, and a batch would be trained on twice.
        loop = checkpoint.get("loops", {}).get("fit_loop")
        batches = loop and loop["epoch_loop.batch_progress"]["total"]
        if batches and batches["completed"] < batches["processed"]:
            for epochs in loop["epoch_progress"].values():
                epochs["ready"] = epochs["started"] = epochs["processed"] + 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # One Path or NumPy number would stop the file loading with weights_only=True.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(self.hparams)
        checkpoint["warmup_steps"] = self.warmup_steps
