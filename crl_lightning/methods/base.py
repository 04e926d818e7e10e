"""The base class of pretraining methods."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.views import method_keys
from crl_lightning.data import Corpus, PretrainDataModule, UnlabeledDataModule, ViewBatch
from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.modules.pretraining import attached_data
from crl_lightning.data.sampling.view_batch import loader_batch_size
from crl_lightning.data.text.documents import Documents
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.evaluation.extraction import Device
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import LossName
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks import Encoder, TextEncoder, projection_head
from crl_lightning.optim import OptimizerConfig

_USUAL_ENCODER = {"cpu": "small_cnn", "cuda": "resnet18", "mps": "resnet18"}


class TextDefaults(NamedTuple):
    """A method's default encoder and number of epochs on text."""

    encoder: str
    epochs: int


class PublishedDefaults(NamedTuple):
    """A method's defaults for an encoder that starts from published weights.

    Attributes:
        train_layers: The default of that setting; None for a few of the last layers.
        brief: Whether to train briefly, on small batches of mild views. Otherwise the length, the
            batch size and the views are those of any other encoder.
        slower: Divides the optimiser's usual learning rate; None for a gentle one.
        freeze_batchnorm: The default of that setting.
    """

    train_layers: int | Literal["all"] | None = None
    brief: bool = True
    slower: float | None = None
    freeze_batchnorm: bool = True


class Method(Trainable):
    """A pretraining method. A subclass defines `compute_loss`, or `batch_loss` if it needs more.

    It also defines `project` if the loss compares embeddings other than the encoder's features. Its
    constructor takes `encoder` and `optimizer`; the other arguments become `--method.*` flags.
    """

    datamodule_class: ClassVar[type[PretrainDataModule]] = UnlabeledDataModule
    views_per_image: ClassVar[int | None] = None  # by default the DataModule's
    default_views: ClassVar[dict[str, Any]] = {}  # for the settings that the user leaves open
    default_optimizer: ClassVar[dict[str, Any]] = {}  # unless the user chooses one
    takes_images: ClassVar[bool] = True
    takes_smaller_views: ClassVar[bool] = True  # whether views may be below the encoder's size
    text_defaults: ClassVar[TextDefaults | None] = None  # None if it takes no text
    published: ClassVar[PublishedDefaults] = PublishedDefaults()
    loss: LossName = "logistic"
    norm_limit: float | None = None  # the longest that `project` can return, if that is known
    _batch: ViewBatch | None = None  # the batch whose loss is being computed
    _loader_checked = False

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

    @classmethod
    def build(cls, encoder: Encoder, optimizer: OptimizerConfig, **options: Any) -> Method:
        """Return the method for the kind of data that `encoder` takes."""
        cls._check_kind(isinstance(encoder, TextEncoder))
        return cls(encoder=encoder, optimizer=optimizer, **options)

    @classmethod
    def suggestions(cls, inputs: Inputs, size: int | None, accelerator: str) -> dict[str, Any]:
        """Return the method's default settings for these inputs, at image `size` if given."""
        cls._check_kind(isinstance(inputs, Documents))
        if cls.text_defaults is not None and isinstance(inputs, Documents):
            return cls.text_defaults._asdict()
        usual = _USUAL_ENCODER[accelerator]
        size = inputs.usual_size(usual, accelerator, size)
        assert size is not None
        return {"encoder": usual} | cls.default_network(size, accelerator)

    @classmethod
    def _check_kind(cls, is_text: bool) -> None:
        require(
            cls.text_defaults is not None or not is_text,
            f"{cls.__name__} needs images. For text, use --method quick_thoughts, latent_class, "
            "masked or distill.",
        )
        require(cls.takes_images or is_text, f"{cls.__name__} needs text. Use another --method.")

    @classmethod
    def default_network(cls, image_size: int, accelerator: str) -> dict[str, Any]:
        """Return the `encoder`, `encoder_args`, `image_size` and `views` if none is named."""
        return {}

    @classmethod
    def initialize(cls, encoder: Encoder) -> None:
        """Change the initial weights of an untrained encoder that `crl pretrain` has built."""

    def new_projection_head(self, hidden_dim: int | None, output_dim: int | None) -> nn.Module:
        """Return a head for the encoder's features, or the identity if there is no `output_dim`."""
        if hidden_dim is not None and output_dim is None:
            self.ignored_settings["method.hidden_dim"] = "goes with --method.output_dim"
        return projection_head(self.encoder.width, hidden_dim, output_dim)

    def adapt(self, views: Tensor) -> None:
        """Look at sample views [N, 3, S, S] before each fit. Every process gets the same ones."""

    def compute_loss(self, views: Tensor) -> Tensor:
        """Return the mean loss of this process's views, [V, N, 3, S, S]."""
        raise NotImplementedError

    def batch_loss(self, batch: ViewBatch) -> Tensor:
        """Return the batch's mean loss. Override this if the loss needs its rows or labels."""
        return self.compute_loss(self.views_of(batch))

    def project(self, features: Tensor) -> Tensor:
        """Return the embeddings that the loss compares, given the encoder's features [N, D]."""
        return features

    def contrast(self, batch_size: int, ranks: int) -> Contrast | None:
        """Return the loss's negatives at this global batch size, if it has any."""
        return None

    def datamodule(self, corpus: Corpus, **options: Any) -> PretrainDataModule:
        """Return a DataModule that gives the batches that this method expects."""
        options["views"] = (options.get("views") or ViewsConfig()).filled(self.default_views)
        require(
            self.takes_smaller_views or options["views"].size is None,
            f"{type(self).__name__} restores whole images. Use --image_size, not views.size.",
        )
        self.encoder.check_view_size(options["views"].size)
        if options.get("image_size") is None:
            options.setdefault("form", self.encoder.form)
        if self.views_per_image is not None:
            options.setdefault("views_per_image", self.views_per_image)
        return self.datamodule_class(corpus, **options)

    def keys_of(self, views: Tensor) -> Tensor:
        """Return an integer for each view, [V * N], from which a loss draws its masks and noise.

        With this package's DataModules, they are the same for any number of processes.
        """
        if self._batch is None or self._batch.keys is None:
            return torch.randint(2**62, [views.shape[:2].numel()], device=views.device)
        return method_keys(to_device(self._batch.keys.flatten(), views.device))

    def loss_of(self, batch: ViewBatch) -> Tensor:
        """Return `batch_loss`, during which `keys_of` gives this batch's keys."""
        self._batch = batch
        try:
            return self.batch_loss(batch)
        finally:
            self._batch = None

    def in_chunks(self, losses: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `losses(*inputs)` for inputs [N, ...], in the encoder's chunks if it has any.

        `losses` may run twice, and must treat each example alone.
        """
        size = self.encoder.chunk_size
        if size is None:
            return losses(*inputs)
        chunks = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def prepare_loss(self, data: PretrainDataModule, rows: np.ndarray, device: Device) -> None:
        """Get ready to compute the loss on these `rows` of the data. Every process calls this."""
        if type(self).adapt is not Method.adapt:
            self.adapt(data.sample_views())

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        views = ViewBatch.of(batch)
        if views is not batch and not self._loader_checked:
            self._check_loader(views)
            self._loader_checked = True
        return self.logged(self.loss_of(views))

    def _check_loader(self, batch: ViewBatch) -> None:
        """Refuse a first batch from the user's own loader on which training would go wrong."""
        batch.check_pixels(self.encoder)
        views, size = len(batch.views), loader_batch_size(self.trainer.train_dataloader)
        require(
            views != size or len(batch) == size or views == (self.views_per_image or 2),
            f"The loader's batches are {list(batch.views.shape)}, with the examples first. Have "
            "the transform return a list of views, and not their stack.",
        )
        needed = self.views_per_image or 2
        require(
            views >= needed,
            f"{type(self).__name__} needs {needed} views of each example, and the loader gives "
            f"{views}. Have the transform return a list of views.",
        )

    def setup(self, stage: str) -> None:
        self._loader_checked = False
        if stage == "fit" and (data := attached_data(self.trainer)) is not None:
            self.note_training(data.corpus.record(pretrained=True))
            self.prepare_loss(
                data, data.corpus.pretrain_rows, Device.of(self.trainer, data.workers)
            )
        super().setup(stage)
