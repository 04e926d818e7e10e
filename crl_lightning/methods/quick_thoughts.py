"""Quick-thoughts (Logeswaran and Lee, 2018): a sentence picks its neighbours out of the batch."""

from typing import Any

from torch import Tensor

from crl_lightning.data import Corpus, NeighborDataModule, PretrainDataModule
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import neighbor_loss
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method, TextDefaults
from crl_lightning.networks import Encoder
from crl_lightning.networks.text.spec import PAD
from crl_lightning.optim import OptimizerConfig


class QuickThoughts(Method):
    """One encoder for a sentence and for its neighbours, which are compared by cosine.

    Args:
        encoder: The network to train.
        optimizer: The optimiser and its schedule.
        temperature: Divides the cosine similarities.
        span: Consecutive sentences in each example. The others of a span are negatives too.
        hidden_dim: The head's hidden width; by default the encoder's.
        output_dim: The head's output width; null for no head.
        gather: Whether negatives come from every process.
    """

    datamodule_class = NeighborDataModule
    takes_images, text_defaults = False, TextDefaults("bag", epochs=4)
    norm_limit = 1.0

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        temperature: float = 0.2,
        span: int = 2,
        hidden_dim: int | None = None,
        output_dim: int | None = None,
        gather: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, temperature)
        self.save_hyperparameters(ignore="encoder", logger=False)
        require(span >= 2, f"method.span is {span}; use 2 or more.")
        self.head = self.new_projection_head(hidden_dim, output_dim)
        self.span, self.gather = span, gather

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        return super().datamodule(corpus, span=self.span, **options)

    def project(self, features: Tensor) -> Tensor:
        return loss_space(self.head(features), normalize=True)

    def contrast(self, batch_size: int, ranks: int) -> Contrast:
        return Contrast((batch_size if self.gather else batch_size // ranks) - 1, views=self.span)

    def compute_loss(self, views: Tensor) -> Tensor:
        embeddings = self.head(self.encoder(views.flatten(0, 1))).unflatten(0, views.shape[:2])
        present = to_device(views[..., 0] != PAD, embeddings.device)
        return neighbor_loss(embeddings, present, self.temperature, self.gather)
