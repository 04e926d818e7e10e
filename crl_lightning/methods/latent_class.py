"""Contrastive learning from latent classes (Arora et al., 2019): positives share a group."""

from typing import Any

from torch import Tensor

from crl_lightning.data import Corpus, LatentClassDataModule, PretrainDataModule
from crl_lightning.data.modules.pretraining import attached_data
from crl_lightning.data.sampling.samplers import Rho
from crl_lightning.errors import require
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import LossName, latent_class_loss
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method, TextDefaults
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig


class LatentClass(Method):
    """An anchor against a block from its own group and blocks from groups drawn at random.

    In text, a group is a document, and its members are sentences.

    Args:
        encoder: The network to train.
        optimizer: The optimiser and its schedule.
        temperature: Divides the dot products.
        loss: The loss of the margins.
        negatives: Negative blocks drawn for each anchor; null uses the rest of the batch.
        block_size: Images averaged in each positive and negative block.
        rho: How groups are drawn: by size, uniformly, or by a weight for each name.
        normalize: Whether the loss sees embeddings of unit length.
        hidden_dim: The head's hidden width; by default the encoder's.
        output_dim: The head's output width; null for no head.
        gather: Whether in-batch negatives come from every process.
        sync_batchnorm: Whether BatchNorm uses the global batch of all processes.
    """

    datamodule_class = LatentClassDataModule
    text_defaults = TextDefaults("bag", epochs=4)

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        temperature: float = 0.2,
        loss: LossName = "logistic",
        negatives: int | None = None,
        block_size: int = 1,
        rho: Rho = "frequencies",
        normalize: bool = True,
        hidden_dim: int | None = None,
        output_dim: int | None = 128,
        gather: bool = True,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, temperature, sync_batchnorm)
        self.save_hyperparameters(ignore="encoder", logger=False)
        require(block_size >= 1, f"method.block_size is {block_size}; use 1 or more.")
        require(
            negatives is None or negatives >= 1,
            f"method.negatives is {negatives}; use 1 or more, or null for in-batch negatives.",
        )
        self.head = self.new_projection_head(hidden_dim, output_dim)
        self.loss, self.negatives, self.block_size = loss, negatives, block_size
        self.rho, self.normalize, self.gather = rho, normalize, gather
        self.norm_limit = 1.0 if normalize else None
        if negatives and not gather:
            self.ignored_settings["method.gather"] = "does not go with --method.negatives"

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        return super().datamodule(corpus, **self._sampling(), **options)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = attached_data(self.trainer)
        require(
            data is None
            or all(getattr(data, name, "") == value for name, value in self._sampling().items()),
            "LatentClass needs a LatentClassDataModule with the same rho, negatives and "
            "block_size. Its datamodule method makes one.",
        )

    def _sampling(self) -> dict[str, Any]:
        return {"rho": self.rho, "negatives": self.negatives, "block_size": self.block_size}

    def project(self, features: Tensor) -> Tensor:
        return loss_space(self.head(features), self.normalize)

    def contrast(self, batch_size: int, ranks: int) -> Contrast:
        return Contrast(self.negatives or (batch_size if self.gather else batch_size // ranks) - 1)

    def compute_loss(self, views: Tensor) -> Tensor:
        embeddings = self.head(self.encoder(views.flatten(0, 1))).unflatten(0, views.shape[:2])
        blocks = embeddings[1:].unflatten(0, (1 + (self.negatives or 0), self.block_size))
        return latent_class_loss(
            embeddings[0],
            blocks[0],
            blocks[1:] if self.negatives else None,
            temperature=self.temperature,
            loss=self.loss,
            normalize=self.normalize,
            gather=self.gather,
        )
