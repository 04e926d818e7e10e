"""SimCLR (Chen et al., 2020): each view picks its twin out of the whole batch."""

from torch import Tensor

from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import nt_xent
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig


class SimCLR(Method):
    """Two views of each image, a projection head and NT-Xent.

    Args:
        encoder: The network to train.
        optimizer: The optimiser and its schedule.
        temperature: Divides the cosine similarities.
        hidden_dim: The head's hidden width; by default the encoder's.
        output_dim: The head's output width; null for no head.
        gather: Whether negatives come from every process.
        sync_batchnorm: Whether BatchNorm uses the global batch of all processes.
    """

    norm_limit = 1.0

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        temperature: float = 0.2,
        hidden_dim: int | None = None,
        output_dim: int | None = 128,
        gather: bool = True,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, temperature, sync_batchnorm)
        self.save_hyperparameters(ignore="encoder", logger=False)
        self.head = self.new_projection_head(hidden_dim, output_dim)
        self.gather = gather

    @property
    def suits_cuda_graphs(self) -> bool:
        return type(self) is SimCLR  # a subclass may make more passes, or compile its own way

    def project(self, features: Tensor) -> Tensor:
        return loss_space(self.head(features), normalize=True)

    def contrast(self, batch_size: int, ranks: int) -> Contrast:
        images = batch_size if self.gather else batch_size // ranks
        return Contrast(images - 1, views=2, of_views=True)

    def compute_loss(self, views: Tensor) -> Tensor:
        # One forward for both views, or BatchNorm's statistics would tell them apart.
        embeddings = self.head(self.encoder(views.flatten(0, 1)))
        return nt_xent(embeddings.unflatten(0, views.shape[:2]), self.temperature, self.gather)
