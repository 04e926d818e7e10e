"""Training the whole network on labels."""

from dataclasses import replace

from torch import nn

from crl_lightning.errors import require
from crl_lightning.methods.classifier import Classifier
from crl_lightning.networks import Encoder
from crl_lightning.networks.depth import layers_of
from crl_lightning.optim import OptimizerConfig


class FineTune(Classifier):
    """Trains an encoder and a linear head on the labels of a `SupervisedDataModule`.

    Args:
        encoder: The network to train, in place.
        num_classes: The number of classes.
        optimizer: The optimiser and its schedule. Its learning rate is the head's.
        layer_decay: The ratio of each layer's learning rate to the next one's; 1 for no decay.
        label_smoothing: The share of each target that is spread over all classes.
    """

    name = "finetune"

    def __init__(
        self,
        encoder: Encoder,
        num_classes: int,
        optimizer: OptimizerConfig | None = None,
        layer_decay: float = 0.75,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(encoder, num_classes, optimizer)
        require(0 < layer_decay <= 1, f"layer_decay is {layer_decay}; use above 0 and up to 1.")
        require(
            0 <= label_smoothing < 1,
            f"label_smoothing is {label_smoothing}; use at least 0 and below 1.",
        )
        self.save_hyperparameters(ignore=["encoder", "method"], logger=False)
        self.layer_decay, self.label_smoothing = float(layer_decay), float(label_smoothing)
        # A probe leaves it frozen, and Lightning would leave it in eval mode.
        if not any(parameter.requires_grad for parameter in encoder.parameters()):
            encoder.requires_grad_(True)
        encoder.train()

    def learning_rate_scales(self) -> dict[nn.Parameter, float]:
        layers = enumerate(reversed(layers_of(self.encoder.backbone)), 1)
        return {weight: self.layer_decay**depth for depth, layer in layers for weight in layer}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            record = self.labeled_data.corpus.record(pretrained=True)
            self.note_training(replace(record, used_labels=True))
