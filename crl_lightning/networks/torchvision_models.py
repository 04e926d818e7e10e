"""torchvision's classifiers, without their last layer."""

import difflib
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchvision import models

from crl_lightning.errors import UserError, brief, require
from crl_lightning.imports import call_code
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.small import DESIGNS

PREFIX = "torchvision:"
NAMES = tuple(models.list_models(module=models))
RESNETS = tuple(name for name in NAMES if name.startswith(("resnet", "resnext", "wide_resnet")))
_INCEPTIONS = ("googlenet", "inception_v3")
_ONE_SIZE = ("vit_", "maxvit_", "inception_")


class TorchvisionModel:
    """`resnet50`, or `torchvision:resnet50.IMAGENET1K_V2` for that set of weights."""

    def __init__(self, name: str) -> None:
        self.architecture, _, tag = name.removeprefix(PREFIX).partition(".")
        if self.architecture not in NAMES:
            close = difflib.get_close_matches(self.architecture, [*DESIGNS, *NAMES])
            raise UserError(
                f"Unknown encoder {name}. Use {', '.join(close) or 'small_cnn'}, "
                "another torchvision model, timm:NAME, or a class path."
            )
        self._published = models.get_model_weights(self.architecture)
        tags = self._published.__members__
        require(
            not tag or tag.upper() in tags,
            f"{self.architecture} has no weights called {tag}. Use {', '.join(tags)}.",
        )
        self._weights = tags[tag.upper()] if tag else None

    def own_size(self) -> int | None:
        """Return the image size that the weights or the architecture were made for, if any."""
        if self._weights is None and not self.architecture.startswith(_ONE_SIZE):
            return None
        return (self._weights or self._published.DEFAULT).transforms().crop_size[0]

    def size_step(self) -> int | None:
        """Return what other image sizes must be a multiple of, or None if only one size works."""
        return None if self.architecture.startswith(_ONE_SIZE) else 1

    def smallest_size(self) -> int:
        """Return the smallest image size that the model accepts."""
        return max(self._published.DEFAULT.meta["min_size"])

    def without_weights(self, args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the name and arguments that build the same network without a download."""
        ported = self._weights is not None and self.architecture in _INCEPTIONS
        return self.architecture, {"transform_input": True, **args} if ported else dict(args)

    def _options(self, image_size: int, args: Mapping[str, Any]) -> dict[str, Any]:
        name, options = self.without_weights(args)
        if name in _INCEPTIONS:
            options = {"aux_logits": False, "init_weights": True, **options}
        elif name.startswith("vit_"):
            options["image_size"] = image_size
        elif name.startswith("maxvit_"):
            options["input_size"] = image_size, image_size
        return options

    def code(
        self, image_size: int, small_stem: bool, args: Mapping[str, Any], classes: int
    ) -> list[str]:
        """Return Python that builds the backbone as `model`, with a classifier if `classes`."""
        name, options = self.architecture, self._options(image_size, args)
        options |= {"num_classes": classes} if classes else {}
        lines = [
            "import torch, torchvision",
            f"model = {call_code(f'torchvision.models.{name}', **options)}",
        ]
        if small_stem:
            lines += ["model.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)"]
            lines += ["model.maxpool = torch.nn.Identity()"]
        if not classes:
            last = re.sub(r"\.(\d+)", r"[\1]", _head_layers(models.get_model(name, **options))[0])
            lines += [f"model.{last} = torch.nn.Identity()"]
        return lines

    def build(self, image_size: int, small_stem: bool, args: Mapping[str, Any]) -> Encoder:
        """Build the encoder. A ResNet's small stem is 3x3, with no stride and no pooling."""
        name = self.architecture
        model = models.get_model(name, **self._options(image_size, args))
        if small_stem:
            model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
            nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
            model.maxpool = nn.Identity()
        if self._weights is None:
            return Encoder(_headless(model), image_size, channels_last=True)
        state, preset = self._state(), self._weights.transforms()
        if name.startswith("vit_"):
            state = models.vision_transformer.interpolate_embeddings(
                image_size, model.patch_size, state
            )
        model.load_state_dict(state)
        return Encoder(_headless(model), image_size, True, preset.mean, preset.std)

    def _state(self) -> dict[str, Any]:
        try:  # through the builder, which knows the older names in some of the files
            state = models.get_model(self.architecture, weights=self._weights).state_dict()
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                f"Cannot get the weights {self._weights}: {brief(error)}\n"
                f"Save {self._weights.url} in {torch.hub.get_dir()}/checkpoints."  # type: ignore[union-attr]
            ) from error
        return {key: value for key, value in state.items() if not key.startswith("AuxLogits.")}


def _head_layers(model: nn.Module) -> list[str]:
    """Return the names of the classification layer and of the dropout layers before it."""
    heads = ("fc", "classifier", "head", "heads", "dropout")
    layers = [(path, layer) for path, layer in model.named_modules() if path.split(".")[0] in heads]
    last = [path for path, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    return [last, *(path for path, layer in layers if isinstance(layer, nn.Dropout))]


def _headless(model: nn.Module) -> nn.Module:
    for path in _head_layers(model):
        model.set_submodule(path, nn.Identity())
    return model
