"""What every module that trains shares: an encoder, an optimiser and synchronised BatchNorm."""

import math
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from crl_lightning.data import PretrainDataModule
from crl_lightning.data.record import SplitRecord
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import synchronize_batch_norms
from crl_lightning.optim import (
    REFERENCE_BATCH_SIZE,
    OptimizerConfig,
    build_optimizer,
    hidden_weights,
    warmup_cosine,
    warmup_length,
)


class Trainable(pl.LightningModule):
    """The rate follows the global batch, and its schedule spans the Trainer's steps."""

    warmup_steps: int = 0
    rounds_as_several = False  # whether even one process takes the BatchNorm that several do
    has_networks_to_compile = True

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | dict[str, Any] | None = None,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__()
        require(isinstance(encoder, Encoder), "Wrap the module first: Encoder(module, image_size).")
        self.encoder = encoder
        self.optimizer_config = (
            optimizer
            if isinstance(optimizer, OptimizerConfig)
            else OptimizerConfig(**optimizer or {})
        )
        self.sync_batchnorm = sync_batchnorm
        self._plain_norms: dict[nn.Module, type] = {}
        # The settings that were changed to no effect, each with the reason.
        self.ignored_settings: dict[str, str] = {}
        config = self.optimizer_config
        for name in ("trust", "clip_trust"):
            if config.name != "lars" and getattr(config, name) != getattr(OptimizerConfig, name):
                self.ignored_settings[f"optimizer.{name}"] = "goes with --optimizer.name lars"

    def setup(self, stage: str) -> None:
        if (
            stage == "fit"
            and self.sync_batchnorm
            and (self.trainer.world_size > 1 or self.rounds_as_several)
        ):
            self._plain_norms |= synchronize_batch_norms(self)

    def teardown(self, stage: str) -> None:
        while self._plain_norms:  # so that the encoder can go on training in one process
            layer, kind = self._plain_norms.popitem()
            layer.__class__ = kind

    @property
    def reads_views(self) -> bool:
        """Whether the loss may compute on views that are kept on the host. See `tensor_of`.

        This package's losses know where their views are.
        """
        return not type(self).__module__.startswith("crl_lightning.")

    def note_training(self, record: SplitRecord) -> None:
        """Have the encoder remember what it is trained on, so that a probe keeps the split."""
        earlier = self.encoder.split
        self.encoder.split = record if earlier is None else record.after(earlier)

    def logged(self, loss: Tensor) -> Tensor:
        """`loss`, after logging it. The workflows turn that off, and use `TrainingLog`."""
        if self.trainer.log_every_n_steps:  # type: ignore[attr-defined]
            self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def rate_scales(self) -> dict[nn.Parameter, float]:
        """The parameters that get only a share of the rate."""
        return {}

    def _new_weight_scales(self) -> dict[nn.Parameter, float]:
        """Give the encoder's new weights at least the default rate of a new network."""
        config = self.optimizer_config
        usual, own = (
            each.peak_rate(REFERENCE_BATCH_SIZE) for each in (replace(config, lr=None), config)
        )
        return dict.fromkeys(self.encoder.new_weights(), usual / own if 0 < own < usual else 1.0)

    def start_facts(self) -> dict[str, str]:
        """Return what a user should know of it, to print at the start of training."""
        return self.encoder.facts()

    def compile_networks(self) -> None:
        """Compile, in place, what a training step runs."""
        self.encoder.compile()

    @property
    def suits_cuda_graphs(self) -> bool:
        """Whether a step runs the encoder once, on one shape, and nothing else worth compiling."""
        return False

    def training_metrics(self) -> dict[str, float]:
        """What `TrainingLog` adds to its rows. It must be the same on every rank."""
        return {}

    @property
    def scales_loss(self) -> bool:
        """Whether the Trainer multiplies the loss, as it does in fp16."""
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    @property
    def pretraining_data(self) -> PretrainDataModule | None:
        """The DataModule being fitted, unless the user brought a loader of their own."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, PretrainDataModule) else None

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
        dtype = torch.bfloat16 if "bf16" in self.trainer.precision else torch.float32
        scales, hidden = (
            self.rate_scales() | self._new_weight_scales(),
            hidden_weights(self.encoder),
        )
        optimizer = build_optimizer(self, config, batch_size, scales, hidden, dtype)
        scheduler = warmup_cosine(optimizer, int(steps), float(config.warmup))
        self.warmup_steps = warmup_length(int(steps), float(config.warmup))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)

        def unscaled() -> Any:
            # Lightning leaves this to a fused step, which comes after measuring and clipping.
            loss = optimizer_closure()
            if scaler is not None and loss is not None:
                scaler.unscale_(getattr(optimizer, "optimizer", optimizer))
            return loss

        fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        super().optimizer_step(
            epoch, batch_idx, optimizer, unscaled if fused else optimizer_closure
        )

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser, whose gradients it takes for scaled.
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)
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
