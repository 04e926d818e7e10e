"""The mean and the standard deviation that a file of weights expects of its images."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.input_spec import IMAGENET_MEAN, IMAGENET_STD


@dataclass(frozen=True)
class Normalization:
    """A mean and a std, for all channels or for each. `origin` names their source in errors."""

    mean: Sequence[float]
    std: Sequence[float]
    origin: str

    def apply_to(self, encoder: Encoder) -> None:
        """Have `encoder` normalise its images with these values."""
        channels = len(encoder.get_buffer("mean"))
        for name, values, low, high in (("mean", self.mean, -1, 1), ("std", self.std, 0, math.inf)):
            require(
                isinstance(values, list | tuple)
                and len(values) in (1, channels)
                and all(isinstance(value, int | float) and low < value < high for value in values),
                f"The {name} {self.origin} is {values}. Give --mean and --std for pixels from 0 "
                f"to 1, each as a list of 1 or {channels} numbers.",
            )
            encoder.get_buffer(name).copy_(torch.tensor(values).view(-1, 1, 1))


SELF_SUPERVISED = Normalization(
    IMAGENET_MEAN,
    IMAGENET_STD,
    "ImageNet's, as is usual for such checkpoints; if this one differs, give --mean and --std",
)


def normalization_beside(weights: Path, architecture: str | None) -> Normalization | None:
    """Return what a file of `crl export`, timm or transformers declares beside `weights`."""
    description = weights.with_name(f"{weights.name}.json")
    config = _read(config_file := weights.with_name("config.json"))
    processor = _read(processor_file := weights.with_name("preprocessor_config.json"))
    # The folder may hold the weights of several models.
    is_ours = architecture is not None and config.get("architecture") == architecture
    for file, values, prefix in (
        (description, _read(description).get("preprocessing"), ""),
        (config_file, config.get("pretrained_cfg", config) if is_ours else None, ""),
        (processor_file, processor if processor.get("do_normalize", True) else None, "image_"),
    ):
        if isinstance(values, Mapping) and {f"{prefix}mean", f"{prefix}std"} <= values.keys():
            return Normalization(values[f"{prefix}mean"], values[f"{prefix}std"], f"from {file}")
    return None


def _read(file: Path) -> Mapping[str, Any]:
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(
            f"Cannot read the normalisation from {file}: {brief(error)}. Give --mean and --std."
        ) from error
    return content if isinstance(content, Mapping) else {}
