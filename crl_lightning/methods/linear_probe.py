"""A linear classifier on a frozen encoder."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from crl_lightning import _compat
from crl_lightning.data.modules.labeled import rows_of_this_rank
from crl_lightning.errors import require
from crl_lightning.evaluation.extraction import Extraction
from crl_lightning.evaluation.features import Features, encode
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.probing import fit_probe
from crl_lightning.methods.classifier import Classifier
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig

_TINY_VARIANCE = 1e-10  # BatchNorm's own would swamp an untrained encoder's small features


class LinearProbe(Classifier):
    """With a `LabeledDataModule`, `fit` encodes each image once, solves for the head and stops.

    `train_features` then holds what the head was fitted on, of which each rank has its share.

    Args:
        encoder: Frozen in place: no gradients, and always in eval mode.
        num_classes: The number of classes.
        penalty: The L2 regularisation on standardised features; by default chosen on the
            validation set.
        folds: Chooses `penalty` by cross-validation over this many folds instead.
        optimizer: Trains the head step by step instead, on a `SupervisedDataModule`'s views.
    """

    name = "probe"
    train_features: Features
    fitted_penalty: Tensor

    def __init__(
        self,
        encoder: Encoder,
        num_classes: int,
        penalty: float | None = None,
        folds: int | None = None,
        optimizer: OptimizerConfig | None = None,
    ) -> None:
        super().__init__(encoder, num_classes, optimizer)
        require(penalty is None or penalty > 0, f"The penalty is {penalty}; use a positive number.")
        require(folds is None or folds > 1, f"folds is {folds}; use 2 or more.")
        self.save_hyperparameters(ignore="encoder", logger=False)
        self.penalty, self.folds = penalty and float(penalty), folds
        self.automatic_optimization = optimizer is not None
        encoder.requires_grad_(False).eval()
        # With standardised features, one learning rate suits every encoder.
        norm = nn.BatchNorm1d(encoder.width, _TINY_VARIANCE, affine=False)
        self.norm = None if optimizer is None else norm
        self.register_buffer("fitted_penalty", torch.tensor(0.0))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features if self.norm is None else self.norm(features))

    def linear_head(self) -> LinearHead:
        weight, bias = super().linear_head()
        if (norm := self.norm) is None:
            return LinearHead(weight, bias)
        assert norm.running_var is not None and norm.running_mean is not None
        weight = weight * (norm.running_var + norm.eps).rsqrt()
        return LinearHead(weight, bias - (weight * norm.running_mean).sum(dim=1))

    def configure_optimizers(self) -> Any:
        return super().configure_optimizers() if self.automatic_optimization else []

    def on_train_start(self) -> None:
        if not self.automatic_optimization:
            count = rows_of_this_rank(self.trainer.train_dataloader)
            self._extraction = Extraction(count, self.encoder.width)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        if self.automatic_optimization:
            return super().training_step(batch, batch_idx)
        self._extraction.add(encode(self.encoder, batch))
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.automatic_optimization or batch_idx + 1 < self.trainer.num_training_batches:
            return
        corpus, features = self.labeled_data.corpus, vars(self).pop("_extraction").finish()
        head, penalty, self.train_features = fit_probe(
            corpus, features, self.device, self.penalty, self.folds
        )
        self.set_solution(head, penalty)
        self.trainer.should_stop = True

    def set_solution(self, head: LinearHead, penalty: float) -> None:
        """Load a head that was solved with this L2 regularisation. This needs a Trainer."""
        self.head.load_state_dict(head._asdict())
        self.fitted_penalty.fill_(penalty)
        # Count the solution as a step, or checkpoint callbacks see nothing new to save.
        _compat.count_manual_step(self.trainer)
