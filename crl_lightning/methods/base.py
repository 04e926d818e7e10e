"""What a pretraining method defines."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.views import spare_keys
from crl_lightning.data import Corpus, PretrainDataModule, UnlabeledDataModule
from crl_lightning.data.inputs import Inputs
from crl_lightning.data.pretraining import HostViews, tensor_of
from crl_lightning.data.text.documents import Documents
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import LossName
from crl_lightning.methods.trainable import Trainable
from crl_lightning.networks import Encoder, TextEncoder, projection_head
from crl_lightning.optim import OptimizerConfig

_USUAL_ENCODER = {"cpu": "small_cnn", "cuda": "resnet18", "mps": "resnet18"}


class TextDefaults(NamedTuple):
    """What a method trains on text, and for how long, unless the user says."""

    encoder: str
    epochs: int


class Method(Trainable):
    """A subclass defines `compute_loss`, and `project` if the loss has a space of its own.

    Its constructor takes `encoder` and `optimizer`; the other arguments become `--method.*` flags.
    """

    datamodule_class: ClassVar[type[PretrainDataModule]] = UnlabeledDataModule
    views_per_image: ClassVar[int | None] = None  # by default the DataModule's
    default_views: ClassVar[dict[str, Any]] = {}  # for the settings that the user leaves open
    takes_images: ClassVar[bool] = True
    takes_smaller_views: ClassVar[bool] = True  # than the encoder's image size
    text_defaults: ClassVar[TextDefaults | None] = None  # None if it takes no text
    loss: LossName = "logistic"
    norm_limit: float | None = None  # the longest that `project` can return, if that is known
    _keys: Tensor | None = None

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
        """The method for the kind of data that `encoder` takes."""
        cls._check_kind(isinstance(encoder, TextEncoder))
        return cls(encoder=encoder, optimizer=optimizer, **options)

    @classmethod
    def suggestions(cls, inputs: Inputs, size: int | None, accelerator: str) -> dict[str, Any]:
        """Its `default_network` at the asked `size` or the images' own, or its `text_defaults`."""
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
            f"{cls.__name__} needs images. For text, use --method quick_thoughts, latent_class "
            "or masked.",
        )
        require(cls.takes_images or is_text, f"{cls.__name__} needs text. Use another --method.")

    @classmethod
    def default_network(cls, image_size: int, accelerator: str) -> dict[str, Any]:
        """The `encoder`, `encoder_args` and `image_size` to use if the user names no encoder."""
        return {}

    @classmethod
    def initialize(cls, encoder: Encoder) -> None:
        """Change the first weights of an encoder that `crl pretrain` has built with random ones."""

    def new_projection_head(self, hidden_dim: int | None, output_dim: int | None) -> nn.Module:
        """Return a head for the encoder's features, or the identity if there is no `output_dim`."""
        if hidden_dim is not None and output_dim is None:
            self.ignored_settings["method.hidden_dim"] = "goes with --method.output_dim"
        return projection_head(self.encoder.width, hidden_dim, output_dim)

    def adapt(self, views: Tensor) -> None:
        """Called before each fit with a sample of views [N, 3, S, S], the same on every rank."""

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
        """Within `compute_loss`, an integer for each view, [slots * N], to draw its masks from.

        With this package's DataModules, it is the same for any number of ranks.
        """
        if self._keys is None:
            return torch.randint(2**62, [views.shape[:2].numel()], device=views.device)
        return spare_keys(to_device(self._keys.flatten(), views.device))

    def loss_of(self, views: Tensor | HostViews, keys: Tensor | None) -> Tensor:
        """`compute_loss` of views that were made from these `keys`."""
        self._keys = keys
        try:
            return self.compute_loss(tensor_of(views, self.reads_views))
        finally:
            self._keys = None

    def in_chunks(self, losses: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`losses(*inputs)` of inputs [N, ...], in the encoder's chunks if it has any.

        `losses` may run twice, and must treat each example alone.
        """
        size = self.encoder.chunk_size
        if size is None:
            return losses(*inputs)
        chunks = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def adapt_to(self, data: PretrainDataModule) -> None:
        """Call `adapt`, if the method has one."""
        if type(self).adapt is not Method.adapt:
            self.adapt(data.sample_views())

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def training_step(self, views: Tensor | HostViews) -> Tensor:
        data = self.pretraining_data
        return self.logged(self.loss_of(views, data.latest_keys if data else None))

    def setup(self, stage: str) -> None:
        if stage == "fit" and (data := self.pretraining_data) is not None:
            self.note_training(data.corpus.record(pretrained=True))
            self.adapt_to(data)
        super().setup(stage)
