"""Decoders for the reconstruction methods. They are discarded after pretraining."""

import itertools
import math

import torch
from torch import Tensor, nn

from crl_lightning.networks.attention import tune_attention

_SMALLEST_GRID, _NARROWEST = 4, 16
_HEAD_WIDTH = 32


class ConvolutionalDecoder(nn.Module):
    """Codes [N, K] -> [N, 3, S, S]: a coarse grid, doubled until it covers the image.

    The grid has `width` channels, and each doubling halves them.
    """

    def __init__(self, code_dim: int, image_size: int, width: int) -> None:
        super().__init__()
        doublings = max(1, int(math.log2(image_size / _SMALLEST_GRID)))
        self.image_size, self.grid = image_size, math.ceil(image_size / 2**doublings)
        self.spread = nn.Linear(code_dim, self.grid**2 * width)
        widths = [max(min(width, _NARROWEST), width >> stage) for stage in range(doublings)]
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise([*widths, 3]):
            layers += [nn.ReLU(), nn.Conv2d(inputs, 4 * outputs, 3, padding=1), nn.PixelShuffle(2)]
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.spread(codes).unflatten(1, (self.grid, self.grid, -1)).permute(0, 3, 1, 2)
        return self.layers(maps)[..., : self.image_size, : self.image_size]


def linear_decoder(code_dim: int, image_size: int) -> nn.Module:
    """Return a linear map from codes [N, K] to images [N, 3, S, S]."""
    shape = 3, image_size, image_size
    return nn.Sequential(nn.Linear(code_dim, math.prod(shape)), nn.Unflatten(1, shape))


class PatchDecoder(nn.Module):
    """A transformer over the encoded patches and one placeholder for each hidden patch."""

    positions: Tensor

    def __init__(self, inputs: int, grid: int, outputs: int, width: int, depth: int) -> None:
        from timm.layers import build_sincos2d_pos_embed
        from timm.models.vision_transformer import Block

        super().__init__()
        heads = math.gcd(width, max(1, width // _HEAD_WIDTH))
        self.embed = nn.Linear(inputs, width)
        self.placeholder = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
        tune_attention(self)
        self.register_buffer("positions", build_sincos2d_pos_embed([grid, grid], width))

    def forward(self, tokens: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Predict the `hidden` patches [N, H] from `tokens` that end with the `visible` [N, V]."""
        others, seen = self.embed(tokens).tensor_split([-visible.shape[1]], dim=1)
        # Attention ignores order, so the tokens need position embeddings but no reordering.
        parts = others, seen + self.positions[visible], self.placeholder + self.positions[hidden]
        return self.predict(self.blocks(torch.cat(parts, dim=1))[:, -hidden.shape[1] :])
