"""Functional regularisation (Garg and Liang, 2020): a method's loss restricts the encoder."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from crl_lightning.data import RegularizedDataModule
from crl_lightning.data.modules.regularized import JointViews
from crl_lightning.distributed import mean_over_ranks
from crl_lightning.errors import Diverged, require
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.supervised import RegularizerStatus
from crl_lightning.methods.base import Method
from crl_lightning.methods.fine_tune import FineTune
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.networks.encoder import evaluating, keeping_statistics
from crl_lightning.optim import OptimizerConfig
from crl_lightning.randomness import keeping_random_state, seed_torch

# At zero, the method's own head would get no gradient to scale back up. fp16 needs more.
_LEAST_WEIGHT, _LEAST_IN_FP16 = 1e-8, 1e-3
_MEMORY, _STEPS_PER_GAP = 10, 25
_MARGIN = 0.02  # the weight aims this far inside the threshold, or half of all runs would miss it


@dataclass
class RegularizationConfig:
    """How the loss on the unlabelled images is added to the supervised loss.

    Args:
        weight: Multiplies the unlabelled loss. With a threshold, this is only the first value.
        threshold: The most that this loss may be on held-out images. The weight then adapts.
        rate: The weight's step for each unit of relative excess over the threshold.
        batch_size: Unlabelled examples a step over all devices; by default as for the labelled.
    """

    weight: float = 1.0
    threshold: float | None = None
    rate: float = 0.1
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name, least in {"weight": 0, "rate": 0, "batch_size": 2, "threshold": None}.items():
            value, wanted = getattr(self, name), "a number" if least is None else f"{least} or more"
            require(
                value is None or (math.isfinite(value) and (least is None or value >= least)),
                f"regularization.{name} is {value}; use {wanted}.",
            )


class Regularized(FineTune):
    """Minimises cross-entropy + weight * the `method`'s loss. Use with a `RegularizedDataModule`.

    The method's head minimises its own loss, whatever the weight. The encoder's BatchNorm takes its
    running statistics from the labelled images alone. Other arguments are as for `FineTune`.
    """

    weight: Tensor
    recent: Tensor  # the two losses, averaged over the last steps
    gap: Tensor  # how much higher the method's loss is on held-out images

    def __init__(
        self,
        method: Method,
        num_classes: int,
        optimizer: OptimizerConfig | None = None,
        regularization: RegularizationConfig | dict[str, Any] | None = None,
        layer_decay: float = 0.75,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(method.encoder, num_classes, optimizer, layer_decay, label_smoothing)
        if not isinstance(regularization, RegularizationConfig):
            regularization = RegularizationConfig(**regularization or {})
        self.method, self.regularization = method.train(), regularization
        self.has_networks_to_compile = method.has_networks_to_compile
        self.ignored_settings |= method.ignored_settings
        if regularization.threshold is None and regularization.rate != RegularizationConfig.rate:
            self.ignored_settings["regularization.rate"] = "goes with --regularization.threshold"
        self.register_buffer("weight", torch.tensor(float(regularization.weight)))
        self.register_buffer("recent", torch.zeros(2))
        self.register_buffer("gap", torch.tensor(0.0))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            require(
                isinstance(self.labeled_data, RegularizedDataModule),
                "Fit this Regularized with a RegularizedDataModule.",
            )
            data = self._data
            self.method.prepare_loss(
                data.unlabeled, data.unlabeled_rows, Device.of(self.trainer, data.workers)
            )

    @property
    def _data(self) -> RegularizedDataModule:
        return cast(RegularizedDataModule, self.labeled_data)

    @property
    def _applied_weight(self) -> Tensor:
        return self.weight.clamp(min=_LEAST_IN_FP16 if self.scales_loss else _LEAST_WEIGHT)

    def start_facts(self) -> dict[str, str]:
        return self.method.start_facts()

    def compile_networks(self) -> None:
        self.method.compile_networks()

    def training_step(self, batch: JointViews, batch_idx: int) -> Tensor:
        supervised = self.batch_loss(batch.labeled)
        with keeping_statistics(self.encoder):
            unsupervised = self.method.loss_of(batch.unlabeled)
        self._losses = torch.stack([supervised, unsupervised]).detach()
        return self.logged(supervised + self._applied_weight * unsupervised)

    def on_train_batch_start(self, batch: JointViews, batch_idx: int) -> int | None:
        return self.method.on_train_batch_start(batch.unlabeled, batch_idx)

    def on_train_batch_end(self, outputs: Any, batch: JointViews, batch_idx: int) -> None:
        self.method.on_train_batch_end(outputs, batch.unlabeled, batch_idx)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        shared, weight = set(self.encoder.parameters()), self._applied_weight
        for parameter in self.method.parameters():
            if parameter not in shared and parameter.grad is not None:
                parameter.grad.div_(weight)

    def optimizer_step(self, *args: Any, **options: Any) -> None:
        """Take a step, and then adapt the weight of the unlabelled loss."""
        super().optimizer_step(*args, **options)
        losses, step = mean_over_ranks(self._losses), self.global_step + 1
        losses = losses.where(losses.isfinite(), self.recent)
        self.recent.lerp_(losses.to(self.recent), 1 / min(step, _MEMORY))
        if (threshold := self.regularization.threshold) is None:
            return
        if step % _STEPS_PER_GAP == 0:
            self.gap.copy_(self._held_out_loss() - self.recent[1])
        expected, aim = losses[1] + self.gap, threshold - _MARGIN * abs(threshold)
        excess = (expected - aim) / expected.abs().clamp(min=max(abs(aim), 1e-12))
        self.weight.add_(excess, alpha=self.regularization.rate).clamp_(min=0)

    def training_metrics(self) -> dict[str, float]:
        names = "train/supervised_loss", "regularization/train", "regularization/weight"
        return dict(zip(names, [*self.recent.tolist(), float(self.weight)], strict=True))

    def _held_out_loss(self) -> Tensor:
        live = [layer for layer in batch_norms(self.method) if layer.training]
        precision = self.trainer.precision_plugin.forward_context()
        with (
            keeping_statistics(self),
            evaluating(self),
            keeping_random_state(self.device),
            precision,
        ):
            seed_torch(0)
            seed_torch(0, self.device)
            for layer in live:  # the running statistics are those of other images
                layer.training = True
            losses = [self.method.loss_of(views) for views in self._data.held_out_views()]
        return mean_over_ranks(torch.stack(losses).mean())

    def standing(self) -> RegularizerStatus:
        """Return the method's loss on held-out images. Every process must call this."""
        loss = float(self._held_out_loss())
        if not math.isfinite(loss):
            raise Diverged("the loss on the unlabelled images is")
        return RegularizerStatus(loss, float(self.weight), self.regularization.threshold)
