"""An undercomplete autoencoder, with sparse and denoising (Vincent et al., 2008) variants."""

from typing import Literal

import torch
from torch import Tensor, nn

from crl_lightning.augment.randomness import normal
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.evaluation.reconstruction import Reconstruction
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.reconstructor import Reconstructor
from crl_lightning.networks import Encoder
from crl_lightning.networks.backbones import LinearMap
from crl_lightning.networks.decoders import ConvolutionalDecoder, linear_decoder
from crl_lightning.optim import OptimizerConfig

_DECODER_WIDTH = 64


class Autoencoder(Reconstructor):
    """Restores each image from a code.

    The loss is the squared error over the images' variance, so the mean image scores 1.

    Args:
        encoder: The network to train.
        optimizer: The optimiser and its schedule.
        code_dim: The width of a linear layer after the encoder; null decodes its features.
        decoder: The kind of decoder.
        decoder_width: A convolutional decoder's first channels.
        sparsity: The weight of L1 regularisation on the code, which then passes through a ReLU.
        noise: The standard deviation of Gaussian noise on the encoder's input, from 0 to 1.
        ordered: Whether each image is restored from a random first part of its code (Rippel et
            al., 2014), which sorts the units by importance.
        sync_batchnorm: Whether BatchNorm uses the global batch of all processes.
    """

    center: Tensor
    scale: Tensor

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        code_dim: int | None = 128,
        decoder: Literal["convolutional", "linear"] = "convolutional",
        decoder_width: int = _DECODER_WIDTH,
        sparsity: float = 0.0,
        noise: float = 0.0,
        ordered: bool = False,
        sync_batchnorm: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer, sync_batchnorm=sync_batchnorm)
        self.save_hyperparameters(ignore="encoder", logger=False)
        size, width = encoder.image_size, encoder.width if code_dim is None else code_dim
        require(
            min(width, decoder_width) > 0, "method.code_dim and decoder_width must be positive."
        )
        require(0 <= sparsity < torch.inf, f"method.sparsity is {sparsity}; use 0 or more.")
        require(0 <= noise <= 1, f"method.noise is {noise}; use 0 to 1.")
        require(
            min(width, encoder.width) < 3 * size**2 or sparsity or noise,
            f"A code of {width} numbers can simply copy an image of {3 * size**2}. Lower "
            "method.code_dim, or set method.sparsity or method.noise.",
        )
        self.sparsity, self.noise, self.ordered = float(sparsity), float(noise), ordered
        self.bottleneck = nn.Identity() if code_dim is None else nn.Linear(encoder.width, width)
        if decoder == "linear":
            self.decoder = linear_decoder(width, size)
            if decoder_width != _DECODER_WIDTH:
                reason = "goes with --method.decoder convolutional"
                self.ignored_settings["method.decoder_width"] = reason
        else:
            self.decoder = ConvolutionalDecoder(width, size, decoder_width)
        self.register_buffer("center", torch.full((3, size, size), 0.5))
        self.register_buffer("scale", torch.tensor(0.25))
        self.register_buffer("adapted", torch.tensor(False))

    def adapt(self, views: Tensor) -> None:
        if not self.get_buffer("adapted"):  # a trained decoder depends on the values that it had
            self.center.copy_(views.mean(dim=0))
            self.scale.copy_(views.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-3))
            self.get_buffer("adapted").fill_(True)

    @property
    def reads_views(self) -> bool:
        return bool(self.noise) or super().reads_views

    def corrupt(self, images: Tensor, keys: Tensor) -> Tensor:
        if not self.noise:
            return images
        return images + self.noise * normal(keys, images[0].numel()).view(images.shape)

    def code(self, features: Tensor) -> Tensor:
        if isinstance(self.encoder.backbone, LinearMap):  # as PCA does, whatever the contrast
            features = (features - self.encoder(self.center[None])) / self.scale
        code = self.bottleneck(features)
        return code.relu() if self.sparsity else code

    def project(self, features: Tensor) -> Tensor:
        return super().project(self.code(features))

    def decode(self, code: Tensor) -> Tensor:
        return self.center + self.scale * self.decoder(code)

    def compute_loss(self, views: Tensor) -> Tensor:
        images, keys = views.flatten(0, 1), self.keys_of(views)
        code = self.code(self.encoder(self.corrupt(images, keys)))
        if self.ordered:
            places = torch.arange(code.shape[1], device=code.device)
            code = code * (places <= to_device(keys % len(places), code.device)[:, None])
        return self.in_chunks(self._losses, code, images).mean()

    def _losses(self, code: Tensor, images: Tensor) -> Tensor:
        errors = (self.decode(code) - to_device(images, code.device)).square().mean(dim=(1, 2, 3))
        # The L1 norm at unit length, in [0, 1]: a plain one is evaded by shrinking the code.
        density = loss_space(code, normalize=True).sum(dim=1) / code.shape[1] ** 0.5
        return errors / self.scale**2 + self.sparsity * density

    def reconstruct(self, images: Tensor, keys: Tensor) -> Reconstruction:
        shown = self.corrupt(images, keys)
        code = self.code(self.encoder(shown))
        restored = self.decode(code)
        return Reconstruction(shown, restored, restored, images, code if self.sparsity else None)
