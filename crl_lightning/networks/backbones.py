"""Encoders by name."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torchvision import models

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.errors import UserError, require
from crl_lightning.imports import import_class
from crl_lightning.networks.encoder import Encoder

Stem = Literal["small", "standard"]
RESNETS = tuple(models.list_models(include=["resnet*", "resnext*", "wide_resnet*"]))


def default_stem(image_size: int) -> Stem:
    """The standard stem shrinks an image fourfold at once, which small images cannot afford."""
    return "small" if image_size <= SMALL_IMAGE_SIZE else "standard"


class GlobalAveragePool(nn.Module):
    """[N, C, H, W] -> [N, C]. torch's own copies the maps to another layout on the way back."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).sum(dim=(1, 2)) / (maps.shape[2] * maps.shape[3])


def small_cnn() -> nn.Sequential:
    """Five convolutions and average pooling: 512 features, and fast enough for a CPU."""
    layers: list[nn.Module] = []
    inputs = 3
    for outputs, kernel, stride in ((48, 4, 2), (96, 3, 2), (96, 3, 1), (192, 3, 2), (512, 1, 1)):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        inputs = outputs
    return nn.Sequential(*layers, GlobalAveragePool())


def resnet(name: str, stem: Stem) -> nn.Module:
    """A torchvision ResNet without its classifier. The small stem is 3x3, unstrided, unpooled."""
    model = models.get_model(name)
    model.fc = nn.Identity()
    if stem == "small":
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    return model


def build_encoder(
    name: str, image_size: int, stem: Stem | None = None, args: Mapping[str, Any] | None = None
) -> Encoder:
    """`small_cnn`, a torchvision ResNet, or the class path of a module built with `args`."""
    if "." in name:
        module_class = import_class(name, nn.Module)
        try:
            return Encoder(module_class(**(args or {})), image_size)
        except TypeError as error:
            raise UserError(f"Cannot build {name}: {error}. Check encoder_args.") from error
    require(
        name == "small_cnn" or name in RESNETS,
        f"Unknown encoder {name}. Use small_cnn, {', '.join(RESNETS)}, or a class path.",
    )
    require(not args, f"{name} takes no encoder_args; they are for an encoder given by class path.")
    backbone = (
        small_cnn() if name == "small_cnn" else resnet(name, stem or default_stem(image_size))
    )
    return Encoder(backbone, image_size, channels_last=True)
