"""Encoders and heads."""

from crl_lightning.networks.backbones import Stem, build_encoder, default_stem
from crl_lightning.networks.encoder import Encoder, ImageEncoder, evaluating, to_float
from crl_lightning.networks.heads import projection_head
from crl_lightning.networks.input_spec import ImageSpec, InputSpec
from crl_lightning.networks.text.encoder import TextEncoder
from crl_lightning.networks.text.spec import TextSpec

__all__ = [
    "Encoder",
    "ImageEncoder",
    "ImageSpec",
    "InputSpec",
    "Stem",
    "TextEncoder",
    "TextSpec",
    "build_encoder",
    "default_stem",
    "evaluating",
    "projection_head",
    "to_float",
]
