"""What a pretraining method defines."""

from typing import Any, ClassVar

from torch import Tensor

from crl_lightning.data import Corpus, PretrainDataModule, UnlabeledDataModule
from crl_lightning.data.pretraining import HostViews, tensor_of
from crl_lightning.errors import require
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import LossName
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig


class Method(Trainable):
    """A subclass defines `compute_loss`, and `project` if the loss has a space of its own.

    Its constructor takes `encoder` and `optimizer`; the other arguments become `--method.*` flags.
    """

    datamodule_class: ClassVar[type[PretrainDataModule]] = UnlabeledDataModule
    loss: LossName = "logistic"
    norm_limit: float | None = None  # the longest that `project` can return, if that is known

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | dict[str, Any] | None = None,
        temperature: float = 1.0,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, sync_batchnorm)
        require(temperature > 0, f"method.temperature is {temperature}; use a positive number.")
        self.temperature = float(temperature)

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
        return self.logged(self.compute_loss(tensor_of(views)))

    def setup(self, stage: str) -> None:
        if stage == "fit" and (data := self.pretraining_data) is not None:
            self.note_training(data.corpus.record(pretrained=True))
        super().setup(stage)
