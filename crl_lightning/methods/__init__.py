"""The pretraining methods and the classifiers, each a LightningModule in a file of its own."""

from collections.abc import Mapping
from typing import Any

from crl_lightning.errors import require
from crl_lightning.evaluation.teachers import EncoderTeacher
from crl_lightning.imports import import_class
from crl_lightning.methods.autoencoder import Autoencoder
from crl_lightning.methods.base import Method
from crl_lightning.methods.byol import BYOL
from crl_lightning.methods.distill import Distill
from crl_lightning.methods.fine_tune import FineTune
from crl_lightning.methods.latent_class import LatentClass
from crl_lightning.methods.linear_probe import LinearProbe
from crl_lightning.methods.masked import Masked
from crl_lightning.methods.masked_text import MaskedText
from crl_lightning.methods.quick_thoughts import QuickThoughts
from crl_lightning.methods.reconstructor import Reconstructor
from crl_lightning.methods.regularized import RegularizationConfig, Regularized
from crl_lightning.methods.simclr import SimCLR
from crl_lightning.networks import Encoder, TextEncoder
from crl_lightning.optim import OptimizerConfig

__all__ = [
    "BYOL",
    "METHODS",
    "Autoencoder",
    "Distill",
    "EncoderTeacher",
    "FineTune",
    "LatentClass",
    "LinearProbe",
    "Masked",
    "MaskedText",
    "Method",
    "QuickThoughts",
    "Reconstructor",
    "RegularizationConfig",
    "Regularized",
    "SimCLR",
    "method_class",
]

METHODS: dict[str, type[Method]] = {
    "simclr": SimCLR,
    "byol": BYOL,
    "distill": Distill,
    "latent_class": LatentClass,
    "autoencoder": Autoencoder,
    "masked": Masked,
    "quick_thoughts": QuickThoughts,
}


def method_class(name: str) -> type[Method]:
    """Return a built-in method by name, or any `Method` by class path."""
    if name in METHODS:
        return METHODS[name]
    require("." in name, f"Unknown method {name}. Use {', '.join(METHODS)}, or a class path.")
    return import_class(name, Method)


def build_method(
    settings: Mapping[str, Any], encoder: Encoder, optimizer: OptimizerConfig
) -> Method:
    """Return the method that the `method` section of a config describes, around `encoder`."""
    options = dict(settings)
    return method_class(options.pop("name")).build(encoder, optimizer, **options)


def usual_method(encoder: Encoder) -> str:
    """Return the name of the default method for an encoder whose training is unknown."""
    return "quick_thoughts" if isinstance(encoder, TextEncoder) else "simclr"
