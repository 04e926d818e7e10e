"""Adapters that run a user's albumentations or torchvision transform on uint8 images."""

import os
import random
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image

from crl_lightning.errors import UserError, require
from crl_lightning.randomness import keeping_random_state, seed_host

# The encoder normalises its own input, and batches travel as uint8.
_DROPPED = ("Normalize", "ToFloat", "ToTensorV2")
_DROPPED_AT_THE_END = {"Normalize", "ToDtype", "ConvertImageDtype"}
_DROPPED_AT_THE_END |= {"ToTensor", "PILToTensor", "ToImage", "ToPureTensor"}
OVERSHOOT = 0.25  # bicubic resizing and added noise take pixels a little outside [0, 1]


def user_transform(source: Any) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return the function from an image and a key to a view, for either library's transform."""
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "albumentations" in packages or isinstance(source, str | os.PathLike | dict):
        return UserPipeline(source)
    require(callable(source), f"The transform is a {type(source).__name__}. Give a Compose.")
    return TorchvisionTransform(source)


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
        """Return one view of a uint8 [H, W, 3] image, decided by `key` alone."""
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
        """Return the side of the views, if the pipeline makes squares of one size."""
        shapes = {self(np.zeros((side, side, 3), np.uint8), 0).shape[:2] for side in (1024, 1280)}
        (height, width), *others = shapes
        return height if height == width and not others else None

    def as_dict(self) -> dict[str, Any]:
        """Return the pipeline as plain data that rebuilds it."""
        try:
            return _albumentations().to_dict(self._pipeline)
        except ValueError as error:
            raise UserError(f"The pipeline cannot be saved with the run: {error}") from error


class TorchvisionTransform:
    """A torchvision transform, v1 or v2, or any other function of one PIL image."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._steps = _steps_of(transform)
        while self._steps and _torchvision_name(self._steps[-1]) in _DROPPED_AT_THE_END:
            self._steps.pop()
        self._checked = False

    def __call__(self, image: np.ndarray, key: int) -> np.ndarray:
        """Return one view of a uint8 [H, W, 3] image, decided by `key` alone."""
        if not self._checked:  # black reveals a normalisation that bright images would hide
            self._view(np.zeros_like(image), key)
            self._checked = True
        return self._view(image, key)

    def _view(self, image: np.ndarray, key: int) -> np.ndarray:
        # Under one seed, the three generators would give correlated draws.
        seeds = np.random.SeedSequence(key % 2**64).generate_state(3).tolist()
        view: Any = Image.fromarray(image)
        with keeping_random_state():
            seed_host(*seeds)
            try:
                for step in self._steps:
                    view = step(view)
            except Exception as error:  # users' transforms may raise anything
                raise UserError(
                    f"The transform fails on a PIL image {list(image.shape)}: {error}"
                ) from error
        return _as_uint8(view)


def _torchvision_name(step: Any) -> str | None:
    """Return the name of the step's class if torchvision defines it, without importing that."""
    return type(step).__name__ if type(step).__module__.startswith("torchvision.") else None


def _steps_of(transform: Any) -> list[Callable[[Any], Any]]:
    """Return the transform's steps in order, with nested sequences flattened."""
    if _torchvision_name(transform) == "Compose":
        return [step for part in transform.transforms for step in _steps_of(part)]
    if type(transform) is torch.nn.Sequential:
        return [step for part in transform for step in _steps_of(part)]
    return [transform]


def _as_uint8(view: Any) -> np.ndarray:
    """Convert a transform's output to uint8 [H, W] or [H, W, C], and refuse what is no image."""
    if isinstance(view, Image.Image) and view.mode in ("L", "RGB", "RGBA"):
        return np.asarray(view)
    require(
        torch.is_tensor(view) and view.ndim == 3 and len(view) in (1, 3),
        "The transform must return one grey or RGB image, as a PIL image or a tensor [C, H, W]. "
        "It is called once for each view, so leave out any wrapper that makes several.",
    )
    if view.dtype != torch.uint8:
        low, high = map(float, view.aminmax())
        require(
            view.is_floating_point() and low >= -OVERSHOOT and high <= 1 + OVERSHOOT,
            f"The transform gives {view.dtype} pixels from {low:.3g} to {high:.3g}, but views must "
            "be uint8, or floats in [0, 1]. Remove Normalize, since the encoder normalises its "
            "input, and give ToDtype scale=True.",
        )
        view = (view.float().clamp(0, 1) * 255).round().byte()
    return view.permute(1, 2, 0).numpy(force=True)
