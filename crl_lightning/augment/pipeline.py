"""The one adapter to albumentations: a user's pipeline in place of the standard views."""

import os
import random
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import yaml

from crl_lightning.errors import UserError, require

# The encoder normalises its own input, and batches travel as uint8.
_DROPPED = ("Normalize", "ToFloat", "ToTensorV2")


def _albumentations() -> ModuleType:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it calls the network
    import albumentations

    return albumentations


class UserPipeline:
    """An albumentations pipeline, from the object, its dict or its YAML or JSON file."""

    def __init__(self, source: Any) -> None:
        library = _albumentations()
        try:
            if isinstance(source, str | os.PathLike):
                source = yaml.safe_load(Path(source).read_bytes())  # JSON is YAML too
            pipeline = library.from_dict(source) if isinstance(source, dict) else source
        except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot load views.albumentations: {error!r}. "
                "Give a file written by albumentations.save."
            ) from error
        require(
            isinstance(pipeline, library.BaseCompose | library.BasicTransform),
            "views.albumentations is not a pipeline. Give a Compose, or its YAML or JSON file.",
        )
        whole = type(pipeline) is library.Compose
        steps = pipeline.transforms if whole else [pipeline]
        kept = [step for step in steps if type(step).__name__ not in _DROPPED]
        self._pipeline = library.Compose(kept, p=pipeline.p if whole else 1.0)

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        """One view of a uint8 [H, W, 3] image, decided by `key` alone."""
        # `seed=` would give every transform the same stream, and so correlated decisions.
        seed = key % 2**64
        self._pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        try:
            view = self._pipeline(image=image)["image"]
        except Exception as error:  # users' transforms may raise anything
            raise UserError(
                f"The albumentations pipeline fails on an image {list(image.shape)}: {error}"
            ) from error
        require(
            isinstance(view, np.ndarray) and view.dtype == np.uint8,
            "The albumentations pipeline must give uint8 images. Remove its conversion to floats.",
        )
        return view

    def output_size(self) -> int | None:
        """The side of the views, if the pipeline makes squares of one size."""
        shapes = {self(np.zeros((side, side, 3), np.uint8), 0).shape[:2] for side in (1024, 1280)}
        (height, width), *others = shapes
        return height if height == width and not others else None

    def as_dict(self) -> dict[str, Any]:
        """The pipeline as data that rebuilds it."""
        try:
            return _albumentations().to_dict(self._pipeline)
        except ValueError as error:
            raise UserError(f"The pipeline cannot be saved with the run: {error}") from error
