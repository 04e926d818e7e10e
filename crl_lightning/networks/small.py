"""Convolutional networks that are small enough for a CPU."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PATCH, _STRIDE = 4, 2
_COLORS = ((1, 1, 1), (1, 0, -1), (1, -2, 1))  # brightness, red against blue, and green
_COLOR_SPREADS = (6.0, 1.2, 0.48)  # of a patch's mean, in normalised natural photos
_SPREAD_FLOOR = 0.1  # what varies less is mostly noise
_TINY_MAP = 64  # height times width


class Design(NamedTuple):
    """A first layer of `stem` channels, then convolutions given as (width, kernel, stride)."""

    whitened: bool
    stem: int
    layers: tuple[tuple[int, int, int], ...]


DESIGNS = {
    "small_cnn": Design(False, 48, ((96, 3, 2), (96, 3, 1), (192, 3, 2), (512, 1, 1))),
    "whitened_cnn": Design(True, 48, ((96, 3, 2), (96, 3, 1), (192, 3, 2), (512, 1, 1))),
    "wide_cnn": Design(True, 48, ((64, 3, 2), (128, 3, 2), (128, 3, 1), (1024, 1, 1))),
}


class GlobalAveragePool(nn.Module):
    """[N, C, H, W] -> [N, C]. Unlike torch's layer, its backward pass keeps the memory layout."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).sum(dim=(1, 2)) / (maps.shape[2] * maps.shape[3])


class Whitening(nn.Module):
    """A fixed convolution that approximately whitens the patches of natural photos.

    Cosines times opponent colours are close to the principal components of photos' patches, so it
    needs no data. It keeps the strongest, each with both signs, so that a ReLU loses nothing.
    """

    weight: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        steps = torch.arange(_PATCH, dtype=torch.float64)
        waves = F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / _PATCH))
        colors = F.normalize(steps.new_tensor(_COLORS))
        filters = torch.einsum("ac,ui,vj->auvcij", colors, waves, waves).flatten(0, 2)
        falloff = (1 + 2 * steps[:, None].hypot(steps)) ** -1.5
        spreads = (steps.new_tensor(_COLOR_SPREADS)[:, None, None] * falloff).flatten()
        filters *= (spreads**2 + _SPREAD_FLOOR**2).rsqrt()[:, None, None, None]
        kept = filters[spreads.argsort(descending=True, stable=True)[: channels // 2]]
        self.register_buffer("weight", torch.cat([kept, -kept]).float())

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, stride=_STRIDE, padding=1)


class PatchConv(nn.Conv2d):
    """A convolution that trains as one matrix product where it is 1 x 1 or shrinks a tiny map.

    On a CPU, the convolution kernels take twice as long for those gradients.
    """

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        (kernel, _), (stride, _) = self.kernel_size, self.stride
        if not self.training or not (kernel == 1 or (stride > 1 and height * width <= _TINY_MAP)):
            return super().forward(maps)
        rows = maps.permute(0, 2, 3, 1)
        if kernel > 1:  # a matrix of ones and zeros copies each patch out, padding included
            places = torch.eye(height * width, dtype=maps.dtype, device=maps.device)
            padded = F.pad(places.view(height, width, -1), [0, 0, *self.padding, *self.padding])
            picks = padded.unfold(0, kernel, stride).unfold(1, kernel, stride).movedim(2, -1)
            patches = picks.flatten(0, 3).expand(count, -1, -1).bmm(rows.flatten(1, 2))
            rows = patches.view(count, *picks.shape[:2], kernel**2 * channels)
        return F.linear(rows, self.weight.movedim(1, -1).flatten(1)).permute(0, 3, 1, 2)


def _block(inputs: int, width: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = PatchConv(inputs, width, kernel, stride, (kernel - 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def small_network(design: Design) -> nn.Sequential:
    """Build the design's convolutions, followed by global average pooling."""
    inputs = design.stem
    if design.whitened:
        layers = [Whitening(inputs), nn.ReLU(inplace=True)]
    else:
        layers = _block(3, inputs, _PATCH, _STRIDE)
    for width, kernel, stride in design.layers:
        layers, inputs = layers + _block(inputs, width, kernel, stride), width
    return nn.Sequential(*layers, GlobalAveragePool())


def small_network_code(design: Design, classes: int) -> list[str]:
    """Return lines of Python that build the network as `model` from torch's own layers."""
    norm = f"nn.BatchNorm2d({design.stem}), " * (not design.whitened)
    stem = f"nn.Conv2d(3, {design.stem}, {_PATCH}, {_STRIDE}, 1, bias=False), {norm}nn.ReLU()"
    last = f", nn.Linear({design.layers[-1][0]}, {classes})" * bool(classes)
    return [
        "import torch",
        "from torch import nn",
        f"layers, inputs = [{stem}], {design.stem}",
        f"for width, kernel, stride in {design.layers}:",
        "    conv = nn.Conv2d(inputs, width, kernel, stride, (kernel - 1) // 2, bias=False)",
        "    layers, inputs = [*layers, conv, nn.BatchNorm2d(width), nn.ReLU()], width",
        f"model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(){last})",
    ]
