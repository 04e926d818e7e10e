"""Images as patches, and a timm ViT that sees only some of them."""

from typing import Any

import torch
from torch import Tensor

from crl_lightning._compat import add_positions
from crl_lightning.errors import require
from crl_lightning.networks.encoder import Encoder


def to_patches(images: Tensor, patch: int) -> Tensor:
    """[N, 3, S, S] -> [N, (S / patch)², 3 patch²], row by row."""
    tiles = images.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def from_patches(patches: Tensor, patch: int) -> Tensor:
    """The inverse of `to_patches`."""
    grid = round(patches.shape[1] ** 0.5)
    tiles = patches.reshape(-1, grid, grid, patch, patch, 3)
    return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def pick(tokens: Tensor, places: Tensor) -> Tensor:
    """Return each image's `tokens` [N, L, D] at its own indices `places` [N, K]."""
    return tokens.take_along_dim(places[..., None], dim=1)


def check_patches(architecture: str, patch: int, image_size: int) -> None:
    """Refuse an image size whose edges a network with such patches would drop."""
    require(
        image_size % patch == 0,
        f"{architecture} cuts images into patches of {patch}, which do not fill "
        f"{image_size} pixels. Use --image_size {max(1, round(image_size / patch)) * patch}.",
    )


def patch_size(encoder: Encoder) -> int:
    """Return a plain ViT's patch size. Other networks would leak masked pixels, and are refused."""
    from timm.layers import PatchEmbed
    from timm.models.vision_transformer import VisionTransformer

    vit: Any = encoder.backbone
    require(
        isinstance(vit, VisionTransformer) and isinstance(vit.patch_embed, PatchEmbed),
        "A masked autoencoder needs a plain ViT of timm, which can leave patches out. Use one, "
        "such as timm:vit_small_patch16_224, or --method autoencoder.",
    )
    require(
        vit.attn_pool is None,
        "This ViT pools by attention, which masking would not train. Add "
        "--encoder_args.global_pool avg, or choose another.",
    )
    height, width = vit.patch_embed.patch_size
    require(
        height == width and encoder.image_size % height == 0,
        f"Square patches must fill the image, and {height} x {width} do not fill "
        f"{encoder.image_size} pixels. Change --image_size or --encoder_args.patch_size.",
    )
    return int(height)


def set_sine_positions(encoder: Encoder) -> None:
    """Initialise a ViT's position embeddings with sines, so that neighbours start out similar."""
    from timm.layers import build_sincos2d_pos_embed

    vit: Any = encoder.backbone
    grid = encoder.image_size // patch_size(encoder)
    if vit.pos_embed is not None and vit.embed_dim % 4 == 0:
        vit.pos_embed.data[0, -(grid**2) :] = build_sincos2d_pos_embed([grid, grid], vit.embed_dim)


def encode_visible(encoder: Encoder, normalized: Tensor, visible: Tensor) -> Tensor:
    """Encode only the `visible` patches [N, V]. The output [N, P + V, D] has P prefix tokens."""
    vit: Any = encoder.backbone
    tokens, first = add_positions(vit, vit.patch_embed(normalized)), vit.num_prefix_tokens
    tokens = torch.cat([tokens[:, :first], pick(tokens[:, first:], visible)], dim=1)
    return vit.norm(vit.blocks(vit.norm_pre(tokens)))
