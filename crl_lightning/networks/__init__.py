"""Encoders and heads."""

from crl_lightning.networks.backbones import Stem, build_encoder, default_stem
from crl_lightning.networks.encoder import Encoder, evaluating, to_float
from crl_lightning.networks.heads import projection_head

__all__ = [
    "Encoder",
    "Stem",
    "build_encoder",
    "default_stem",
    "evaluating",
    "projection_head",
    "to_float",
]
