"""BYOL (Grill et al., 2020): each view predicts a momentum teacher's embedding of the other."""

from typing import Any

from torch import Tensor

from crl_lightning.errors import require
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method
from crl_lightning.networks import Encoder, projection_head
from crl_lightning.networks.teacher import MomentumTeacher
from crl_lightning.optim import OptimizerConfig


class BYOL(Method):
    """Two views of each image, a projection head, a predictor and a teacher, with no negatives.

    The loss is the negative cosine similarity, from -1 to 1. The paper's is 2 + 2 times that.

    Args:
        encoder: The network to train.
        optimizer: The optimiser and its schedule.
        momentum: The share of its weights that the teacher keeps in the first step. It rises to 1
            by the last. The paper's 0.996 suits runs of 100,000 steps or more.
        hidden_dim: The hidden width of the head and of the predictor.
        output_dim: The output width of the head and of the predictor.
        sync_batchnorm: Whether BatchNorm uses the global batch of all processes.
    """

    norm_limit = 1.0

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        momentum: float = 0.99,
        hidden_dim: int = 1024,
        output_dim: int = 256,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, sync_batchnorm=sync_batchnorm)
        self.save_hyperparameters(ignore="encoder", logger=False)
        self.head = projection_head(encoder.width, hidden_dim, output_dim)
        self.predictor = projection_head(output_dim, hidden_dim, output_dim)
        self.teacher = MomentumTeacher(encoder, self.head, momentum)

    def project(self, features: Tensor) -> Tensor:
        return loss_space(self.head(features), normalize=True)

    def compile_networks(self) -> None:
        self.encoder.compile()
        self.teacher.encoder.compile()

    def compute_loss(self, views: Tensor) -> Tensor:
        require(len(views) == 2, f"BYOL takes two views of each image, not {len(views)}.")
        images = views.flatten(0, 1)
        # The teacher goes first, so that its activations are freed before the student's are held.
        targets = loss_space(self.teacher(images), normalize=True)
        predictions = loss_space(self.predictor(self.head(self.encoder(images))), normalize=True)
        of_other_view = targets.roll(views.shape[1], dims=0)
        return -(predictions * of_other_view).sum(dim=1).mean()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        # While gradients accumulate, the student has not moved.
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            last = max(1, trainer.estimated_stepping_batches - 1)
            self.teacher.update((trainer.global_step - 1) / last)
