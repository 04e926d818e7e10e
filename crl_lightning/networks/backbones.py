"""Encoders by name."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.errors import UserError, brief, require
from crl_lightning.imports import call_code, import_class
from crl_lightning.networks import hf_models, hugging_face, timm_models, torchvision_models
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.small import DESIGNS, small_network, small_network_code
from crl_lightning.networks.text import models as text_models

Stem = Literal["small", "standard"]
LibraryModel = (
    timm_models.TimmModel | torchvision_models.TorchvisionModel | hf_models.HuggingFaceModel
)
LINEAR, _LINEAR_WIDTH = "linear", 128
_LIBRARIES = (timm_models.PREFIX, torchvision_models.PREFIX)
_AVERAGING = "model.register_forward_hook(lambda _, __, maps: maps.mean((2, 3)))"
_WEIGHT_ARGUMENTS = {"weights", "pretrained", "checkpoint_path"}


def is_class_path(name: str) -> bool:
    """Return whether an encoder's name is the import path of a user's class."""
    return "." in name and not name.startswith((*_LIBRARIES, hugging_face.PREFIX))


def is_pretrained(name: str) -> bool:
    """Return whether an encoder's name asks for pretrained weights."""
    tagged = name.startswith(_LIBRARIES) and ("." in name or name.count(":") > 1)
    return tagged or name.startswith(hugging_face.PREFIX)


def library_model(name: str) -> LibraryModel | None:
    """Return the image model of timm, torchvision or transformers that `name` refers to, if any."""
    if name == hf_models.STORED or name.startswith(hugging_face.PREFIX):
        model = hf_models.HuggingFaceModel(name)
        return model if model.takes_images else None
    if name in (*DESIGNS, LINEAR) or is_class_path(name) or text_models.is_text_model(name):
        return None
    if name.startswith(timm_models.PREFIX):
        return timm_models.TimmModel(name)
    return torchvision_models.TorchvisionModel(name)


def default_stem(name: str, image_size: int | None, has_weights: bool = False) -> Stem | None:
    """Return a ResNet's stem. The standard one shrinks small images, but most weights have it."""
    if (
        image_size is None
        or name.removeprefix(torchvision_models.PREFIX) not in torchvision_models.RESNETS
    ):
        return None
    return "small" if image_size <= SMALL_IMAGE_SIZE and not has_weights else "standard"


class LinearMap(nn.Sequential):
    """A backbone whose features are weighted sums of the pixels."""

    def __init__(self, pixels: int, width: int) -> None:
        layer = nn.Linear(pixels, width, bias=False)
        nn.init.normal_(layer.weight)
        super().__init__(nn.Flatten(), layer)


def linear_encoder(image_size: int, width: int = _LINEAR_WIDTH) -> Encoder:
    """Return a linear encoder, scaled so that one learning rate suits every image size."""
    require(isinstance(width, int) and width > 0, f"encoder_args.width is {width}; use 1 or more.")
    pixels = 3 * image_size**2
    return Encoder(LinearMap(pixels, width), image_size, mean=[0.5] * 3, std=[pixels] * 3)


def build_encoder(
    name: str,
    image_size: int | None = None,
    stem: Stem | None = None,
    args: Mapping[str, Any] | None = None,
    texts: text_models.Texts | None = None,
) -> Encoder:
    """Build an encoder from a built-in name, a library's model name or a class path.

    A text encoder has no `image_size`. A new one trains its tokenizer on what `texts` returns.
    """
    stem, args = stem or default_stem(name, image_size), args or {}
    if text_models.is_text_model(name) and image_size is None:
        encoder = _text_encoder(name, args, texts)
    elif image_size is None:
        raise UserError(f"{name} needs an image_size.")
    else:
        encoder = _image_encoder(name, image_size, stem, args)
    encoder.built_from = name, stem, dict(args)
    return encoder


def _text_encoder(name: str, args: Mapping[str, Any], texts: text_models.Texts | None) -> Encoder:
    try:
        return text_models.build_text_encoder(name, args, texts)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot build {name}: {brief(error)}. Check encoder_args.") from error


def _image_encoder(
    name: str, image_size: int, stem: Stem | None, args: Mapping[str, Any]
) -> Encoder:
    if name in DESIGNS:
        require(not args, f"{name} takes no encoder_args. Leave them out.")
        return Encoder(small_network(DESIGNS[name]), image_size, channels_last=True)
    model = library_model(name)
    other = "is not an encoder of images" if is_pretrained(name) else "encodes text"
    require(
        model or not text_models.is_text_model(name), f"{name} {other}, and the data is images."
    )
    try:
        if name == LINEAR:
            return linear_encoder(image_size, **args)
        if model is None:
            return Encoder(import_class(name, nn.Module)(**args), image_size)
        require(
            not _WEIGHT_ARGUMENTS & args.keys(),
            "Weights go in the encoder's name, as in timm:resnet18.a1_in1k or "
            "torchvision:resnet18.DEFAULT. Take them out of encoder_args.",
        )
        require(
            default_stem(name, image_size) or stem != "small",
            f"{name} has no small stem; only torchvision's untrained ResNets do. Leave --stem out.",
        )
        return model.build(image_size, stem == "small", args)
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise UserError(
            f"Cannot build {name}: {brief(error)}. Check --image_size and encoder_args."
        ) from error


def standalone_code(
    name: str, image_size: int, stem: Stem | None, args: Mapping[str, Any], classes: int = 0
) -> list[str] | None:
    """Return lines of Python that build the untrained backbone as `model`, without this package.

    With `classes`, the model ends in a classification layer. The result is None if no such code
    exists, as for a user's own class with `classes`.
    """
    if name in DESIGNS:
        return small_network_code(DESIGNS[name], classes)
    if text_models.is_text_model(name):
        return None if classes else text_models.text_code(name, args)
    if name == LINEAR:
        layer = f"nn.Linear({3 * image_size**2}, {args.get('width', _LINEAR_WIDTH)}, bias=False)"
        lines = ["import torch", "from torch import nn"]
        return None if classes else [*lines, f"model = nn.Sequential(nn.Flatten(), {layer})"]
    model = library_model(name)
    # Only a user's class, or a model whose own pooling is switched off, can end in a map.
    may_average = model is None or "global_pool" in args
    averages = may_average and build_encoder(name, image_size, stem, args).averages_map
    if classes and (averages or model is None):
        return None
    if model is not None:
        code = model.code(image_size, stem == "small", args, classes)
        return code and code + [_AVERAGING] * averages
    module, _, own = name.rpartition(".")
    maker = f"getattr(importlib.import_module({module!r}), {own!r})"
    return [
        "import importlib, torch",
        f"model = {call_code(maker, **args)}",
        *[_AVERAGING] * averages,
    ]
