"""The base class of every module that trains an encoder or a head on one."""

import math
import secrets
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from crl_lightning import _compat
from crl_lightning.data import ViewBatch
from crl_lightning.data.modules.pretraining import attached_data, global_batch_size
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import class_path
from crl_lightning.methods.hook_order import ModuleHookFirst
from crl_lightning.networks import Encoder
from crl_lightning.networks.batchnorm import synchronize_batch_norms
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.optim import (
    REFERENCE_BATCH_SIZE,
    OptimizerConfig,
    build_optimizer,
    hidden_weights,
    warmup_cosine,
    warmup_length,
)

DESCRIPTION, DESCRIPTION_VERSION = "crl_lightning", 1  # of the entry in a Trainer's checkpoint


class Trainable(pl.LightningModule):
    """An encoder with an optimiser and synchronised BatchNorm.

    The learning rate follows the global batch size, and its schedule spans the Trainer's steps.
    `on_train_batch_end` runs before the callbacks' hooks, so that a checkpoint holds its effects.
    """

    warmup_steps: int = 0
    rounds_as_several = False  # whether even one process uses synchronised BatchNorm
    has_networks_to_compile = True
    describes_itself = True  # whether its checkpoints say what the commands need to open them
    _description: dict[str, Any] | None = None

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
        if stage != "fit":
            return
        ModuleHookFirst.install(self)
        if self.describes_itself and self._description is None:
            self._description = {
                "version": DESCRIPTION_VERSION,
                "id": secrets.token_hex(4),
                "encoder": vars(EncoderSpec.of_any(self.encoder)),
                "trains_encoder": any(weight.requires_grad for weight in self.encoder.parameters()),
            }
        if self.sync_batchnorm and (self.trainer.world_size > 1 or self.rounds_as_several):
            self._plain_norms |= synchronize_batch_norms(self)

    def teardown(self, stage: str) -> None:
        while self._plain_norms:  # so that the encoder can go on training in one process
            layer, kind = self._plain_norms.popitem()
            layer.__class__ = kind

    @property
    def reads_views(self) -> bool:
        """Whether the loss may compute on the views, and not only pass them to the encoder.

        This package's losses allow for views on the host, and so need not wait for them.
        """
        return not type(self).__module__.startswith("crl_lightning.")

    def views_of(self, batch: ViewBatch) -> Tensor:
        """Return the batch's views for this module's loss."""
        return batch.views if self.reads_views else batch.encoder_input

    def note_training(self, record: SplitRecord) -> None:
        """Have the encoder remember what it is trained on, so that a probe keeps the split."""
        earlier = self.encoder.split
        self.encoder.split = record if earlier is None else record.after(earlier)

    def logged(self, loss: Tensor) -> Tensor:
        """Log and return `loss`. A `TrainingLog` logs it instead, without waiting for a GPU."""
        trainer: Any = self.trainer
        taken = any(getattr(callback, "logs_loss", False) for callback in trainer.callbacks)
        if trainer.log_every_n_steps and not taken:
            self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def log(self, *args: Any, **options: Any) -> None:
        """Log as any LightningModule does, also from a method that is a regulariser."""
        trainer = _compat.attached_trainer(self)
        if trainer is not None and trainer.lightning_module is not self:
            if self.training:  # the loss is also measured on held-out images, in eval mode
                trainer.lightning_module.log(*args, **options)
            return
        if trainer is not None and trainer.training and (data := attached_data(trainer)):
            # Lightning cannot find the size of a `ViewBatch`, by which it weights an epoch's mean.
            size = options.get("batch_size") or data.batch_size // trainer.world_size
            options["batch_size"] = size
        super().log(*args, **options)

    def learning_rate_scales(self) -> dict[nn.Parameter, float]:
        """Return the parameters that get only a share of the learning rate, with that share."""
        return {}

    def _new_weight_scales(self) -> dict[nn.Parameter, float]:
        """Return scales that give new weights at least a new network's default learning rate."""
        config = self.optimizer_config
        usual, own = (
            each.peak_learning_rate(REFERENCE_BATCH_SIZE)
            for each in (replace(config, lr=None), config)
        )
        return dict.fromkeys(self.encoder.new_weights(), usual / own if 0 < own < usual else 1.0)

    def start_facts(self) -> dict[str, str]:
        """Return facts about the module, to print at the start of training."""
        return self.encoder.facts()

    def compile_networks(self) -> None:
        """Compile, in place, the networks that a training step runs."""
        self.encoder.compile()

    @property
    def suits_cuda_graphs(self) -> bool:
        """Whether a step runs the encoder once, on one shape, and nothing else worth compiling."""
        return False

    def training_metrics(self) -> dict[str, float]:
        """Return values for `TrainingLog` to add to its rows, the same on every process."""
        return {}

    @property
    def scales_loss(self) -> bool:
        """Whether the Trainer multiplies the loss, as it does in fp16."""
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        config, batch_size = self.optimizer_config, REFERENCE_BATCH_SIZE
        if config.lr_scaling != "none":
            batch_size = global_batch_size(self.trainer) or 0
            require(
                batch_size,
                "The learning rate follows the batch size, which this loader does not report. Use "
                'a DataLoader with a batch_size, or OptimizerConfig(lr=..., lr_scaling="none").',
            )
        steps = self.trainer.estimated_stepping_batches
        require(
            0 <= steps < math.inf, "The cosine schedule needs an end. Set max_epochs or max_steps."
        )
        batch_size *= self.trainer.accumulate_grad_batches
        dtype = torch.bfloat16 if "bf16" in self.trainer.precision else torch.float32
        scales, hidden = (
            self.learning_rate_scales() | self._new_weight_scales(),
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

        fused = _compat.unscales_in_its_step(optimizer)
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
        _compat.mend_epoch_progress(checkpoint)
        if self._description is not None:  # a resumed training keeps its first weights
            self._description = checkpoint.get(DESCRIPTION, self._description)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # One Path or NumPy number would stop the file loading with weights_only=True.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(self.hparams)
        checkpoint["warmup_steps"] = self.warmup_steps
        if self._description is not None:
            split = (self.encoder.split or SplitRecord.empty()).state_dict()
            now = {"class": class_path(type(self)), "split": split}
            checkpoint[DESCRIPTION] = self._description | now
