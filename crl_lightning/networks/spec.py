"""The description of an encoder that a checkpoint holds."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from crl_lightning.files import plain
from crl_lightning.imports import object_name
from crl_lightning.networks.backbones import Stem, library_model
from crl_lightning.networks.encoder import Encoder

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class EncoderSpec:
    """How to rebuild an encoder, with its initial weights and its output on a test pattern."""

    name: str
    image_size: int
    stem: Stem | None
    args: Mapping[str, Any]
    untrained: Weights
    test_output: Tensor

    @classmethod
    def of(
        cls, encoder: Encoder, name: str, stem: Stem | None, args: Mapping[str, Any]
    ) -> EncoderSpec:
        """Describe an encoder that was built from these settings, so that it needs no download."""
        name, args = encoder.describe(name, args)
        if model := library_model(name):
            name, args = model.without_weights(args)
        weights = copy.deepcopy(encoder.state_dict())
        return cls(name, encoder.image_size, stem, plain(args), weights, encoder.test_output())

    @classmethod
    def of_any(cls, encoder: Encoder) -> EncoderSpec:
        """Describe an encoder by how `build_encoder` built it, or else by its backbone's class."""
        try:
            name, stem, args = encoder.built_from
            json.dumps(plain(args))  # other objects would make the checkpoint unsafe to load
        except AttributeError, TypeError:
            name, stem, args = object_name(encoder.backbone), None, {}
        return cls.of(encoder, name, stem, args)
