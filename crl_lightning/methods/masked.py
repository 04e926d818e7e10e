"""The masked autoencoder (He et al., 2022): restore hidden patches from the visible ones."""

from typing import Any

import torch
from torch import Tensor

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.augment.randomness import derive_keys
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.reconstruction import Reconstruction
from crl_lightning.methods.base import Method
from crl_lightning.methods.masked_text import MaskedText
from crl_lightning.methods.reconstructor import Reconstructor
from crl_lightning.networks import Encoder, TextEncoder
from crl_lightning.networks.decoders import PatchDecoder
from crl_lightning.networks.patches import (
    encode_visible,
    from_patches,
    patch_size,
    pick,
    set_sine_positions,
    to_patches,
)
from crl_lightning.optim import OptimizerConfig

_CAPTION = "The method predicts each patch's pattern; its mean and contrast are the original's."


class Masked(Reconstructor):
    """The encoder sees only the visible patches, and the loss only the hidden ones.

    For a text encoder, `build` gives a `MaskedText`.

    Args:
        encoder: The ViT to train.
        optimizer: The optimiser and its schedule.
        mask_ratio: The share that is hidden; by default 0.75 of patches, and 0.15 of tokens.
        decoder_width: The decoder's width, a multiple of 4; by default two thirds of the encoder's.
        decoder_depth: Its number of blocks; by default two thirds of the encoder's, and at most 8.
        normalize_targets: Whether each hidden patch is standardised by its own mean and variance.
    """

    text_defaults = MaskedText.text_defaults

    def __init__(
        self,
        encoder: Encoder,
        optimizer: OptimizerConfig | None = None,
        mask_ratio: float | None = None,
        decoder_width: int | None = None,
        decoder_depth: int | None = None,
        normalize_targets: bool = True,
    ) -> None:
        super().__init__(encoder, optimizer)
        self.save_hyperparameters(ignore="encoder", logger=False)
        mask_ratio = 0.75 if mask_ratio is None else mask_ratio
        require(0 < mask_ratio < 1, f"method.mask_ratio is {mask_ratio}; use above 0 and below 1.")
        self.patch, self.normalize_targets = patch_size(encoder), normalize_targets
        grid, vit = encoder.image_size // self.patch, encoder.backbone
        self.counts = [grid**2 - round(mask_ratio * grid**2), round(mask_ratio * grid**2)]
        require(
            min(self.counts) > 0,
            f"A mask_ratio of {mask_ratio} hides {self.counts[1]} of {grid**2} patch(es). Change "
            "it, or lower --encoder_args.patch_size.",
        )
        inputs, blocks = int(vit.embed_dim), len(vit.blocks)  # type: ignore[arg-type]
        width = min(512, 32 * max(1, inputs // 48)) if decoder_width is None else decoder_width
        depth = min(8, max(1, 2 * blocks // 3)) if decoder_depth is None else decoder_depth
        require(width > 0 == width % 4, f"method.decoder_width is {width}; use a multiple of 4.")
        require(depth > 0, f"method.decoder_depth is {depth}; use 1 or more.")
        self.decoder = PatchDecoder(inputs, grid, 3 * self.patch**2, width, depth)

    @classmethod
    def build(cls, encoder: Encoder, optimizer: OptimizerConfig, **options: Any) -> Method:
        if not isinstance(encoder, TextEncoder):
            return super().build(encoder, optimizer, **options)
        given = {
            name: value
            for name, value in options.items()
            if value is not None and value is not True
        }
        for name in given.keys() - {"mask_ratio"}:
            raise UserError(f"method.{name} is for images. Leave it out.")
        return MaskedText(encoder, optimizer, **given)

    @classmethod
    def default_network(cls, image_size: int, accelerator: str) -> dict[str, Any]:
        small = image_size <= SMALL_IMAGE_SIZE
        patch = max(2, round(image_size / 8)) if small else 8 if image_size <= 128 else 16
        args = {"patch_size": patch, "global_pool": "avg", "fc_norm": False}
        return {
            "encoder": f"timm:vit_{'tiny' if small else 'small'}_patch16_224",
            "encoder_args": args | ({"depth": 4} if accelerator == "cpu" else {}),
            "image_size": round(image_size / patch) * patch,
        }

    @classmethod
    def initialize(cls, encoder: Encoder) -> None:
        if not isinstance(encoder, TextEncoder):
            set_sine_positions(encoder)

    def compile_networks(self) -> None:
        for block in self.encoder.get_submodule("backbone.blocks").children():
            block.compile()
        self.decoder.compile()

    def predict(self, images: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden patches' indices [N, H], predictions and pixels, both [N, H, K]."""
        images = self.encoder.normalized(images)
        order = derive_keys(to_device(keys, images.device), sum(self.counts)).argsort(dim=1)
        visible, hidden = order.split(self.counts, dim=1)
        predictions = self.decoder(encode_visible(self.encoder, images, visible), visible, hidden)
        return hidden, predictions, pick(to_patches(images, self.patch), hidden)

    def _standard(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if not self.normalize_targets:
            return 0.0, 1.0
        mean = pixels.mean(dim=2, keepdim=True)
        return mean, ((pixels - mean).square().mean(dim=2, keepdim=True) + 1e-6).sqrt()

    def compute_loss(self, views: Tensor) -> Tensor:
        return self.in_chunks(self._losses, views.flatten(0, 1), self.keys_of(views)).mean()

    def _losses(self, images: Tensor, keys: Tensor) -> Tensor:
        _, predictions, pixels = self.predict(images, keys)
        mean, spread = self._standard(pixels)
        return (predictions - (pixels - mean) / spread).square().mean(dim=(1, 2))

    def reconstruct(self, images: Tensor, keys: Tensor) -> Reconstruction:
        hidden, predictions, pixels = self.predict(images, keys)
        (mean, spread), encoder = self._standard(pixels), self.encoder
        patches = to_patches(encoder.normalized(images), self.patch)
        shown, restored = (
            from_patches(patches.scatter(1, hidden[..., None].expand_as(part), part), self.patch)
            * encoder.get_buffer("std")
            + encoder.get_buffer("mean")
            for part in (torch.zeros_like(pixels), predictions.float() * spread + mean)
        )
        caption = _CAPTION * self.normalize_targets
        return Reconstruction(shown, restored, predictions, (pixels - mean) / spread, None, caption)
