"""torchvision's classifiers, without their last layer."""

import difflib
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchvision import models

from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.encoder import Encoder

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
            close = difflib.get_close_matches(self.architecture, ["small_cnn", *NAMES])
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
        """The image size that its weights or its architecture were made for, if any."""
        if self._weights is None and not self.architecture.startswith(_ONE_SIZE):
            return None
        return (self._weights or self._published.DEFAULT).transforms().crop_size[0]

    def smallest_size(self) -> int:
        """The least image size that it takes."""
        return max(self._published.DEFAULT.meta["min_size"])

    def without_weights(self, args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name and the arguments that build the same network with no download."""
        ported = self._weights is not None and self.architecture in _INCEPTIONS
        return self.architecture, {"transform_input": True, **args} if ported else dict(args)

    def build(self, image_size: int, small_stem: bool, args: Mapping[str, Any]) -> Encoder:
        """The encoder. A ResNet's small stem is 3x3, unstrided and unpooled."""
        name, options = self.without_weights(args)
        if name in _INCEPTIONS:
            options = {"aux_logits": False, "init_weights": True, **options}
        elif name.startswith("vit_"):
            options["image_size"] = image_size
        elif name.startswith("maxvit_"):
            options["input_size"] = image_size, image_size
        model = models.get_model(name, **options)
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


def _headless(model: nn.Module) -> nn.Module:
    """Remove the layer that gives the classes, and the dropout that served it."""
    heads = ("fc", "classifier", "head", "heads", "dropout")
    layers = [(path, layer) for path, layer in model.named_modules() if path.split(".")[0] in heads]
    last = [path for path, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    for path, layer in layers:
        if path == last or isinstance(layer, nn.Dropout):
            model.set_submodule(path, nn.Identity())
    return model
