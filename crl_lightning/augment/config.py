"""Settings of the views."""

from dataclasses import dataclass, replace
from typing import Any

from crl_lightning.errors import require

SMALL_IMAGE_SIZE = 64


@dataclass
class ViewsConfig:
    """Random views. Settings left at null are chosen from the image size.

    Args:
        enabled: Whether to augment. When false, a view is the central square of the image.
        crop_scale: Range of the crop's share of the image area.
        crop_ratio: Range of the crop's width over its height.
        flip: Probability of a horizontal flip.
        rotation: Largest rotation, in degrees.
        shift: Largest translation, as a share of the side.
        zoom: Range of the magnification.
        jitter: Probability of colour jitter.
        jitter_strength: Scales the jitter: brightness, contrast and saturation 0.8, hue 0.2.
        grayscale: Probability of dropping colour.
        blur: Probability of a Gaussian blur.
        gamma: Range of the exponent applied to intensities.
        noise: Standard deviation of Gaussian pixel noise, on a scale of 0 to 1.
        albumentations: A pipeline, its YAML or JSON file, or its dict. Replaces all the above.
    """

    enabled: bool = True
    crop_scale: tuple[float, float] | None = None
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.5
    rotation: float = 0.0
    shift: float = 0.0
    zoom: tuple[float, float] = (1.0, 1.0)
    jitter: float = 0.8
    jitter_strength: float | None = None
    grayscale: float = 0.2
    blur: float | None = None
    gamma: tuple[float, float] = (1.0, 1.0)
    noise: float = 0.0
    albumentations: Any = None

    def __post_init__(self) -> None:
        for name in ("flip", "jitter", "grayscale", "blur", "shift", "noise"):
            value = getattr(self, name)
            require(value is None or 0 <= value <= 1, f"views.{name} is {value}; use 0 to 1.")
        for name in ("crop_scale", "crop_ratio", "zoom", "gamma"):
            span = getattr(self, name)
            require(
                span is None or 0 < span[0] <= span[1],
                f"views.{name} is {span}; use [low, high] with 0 < low <= high.",
            )
        require(
            self.crop_scale is None or self.crop_scale[1] <= 1,
            f"views.crop_scale is {self.crop_scale}; a crop covers at most 1 of the area.",
        )
        require(
            self.jitter_strength is None or 0 <= self.jitter_strength <= 2.5,
            f"views.jitter_strength is {self.jitter_strength}; use 0 to 2.5.",
        )

    def for_size(self, image_size: int) -> "ViewsConfig":
        """Fill in the open settings: SimCLR's for large images, milder ones for small images."""
        small = image_size <= SMALL_IMAGE_SIZE
        defaults: dict[str, Any] = {
            "crop_scale": (0.3, 1.0) if small else (0.08, 1.0),
            "jitter_strength": 0.5 if small else 1.0,
            "blur": 0.0 if small else 0.5,
        }
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def describe(self) -> str:
        """The settings that have an effect, in a line."""
        if not self.enabled or self.albumentations is not None:
            return "your albumentations pipeline" if self.enabled else "none"
        active = {k: v for k, v in vars(self).items() if v and v != (1, 1) and k != "enabled"}
        if not self.jitter:
            active.pop("jitter_strength", None)
        return ", ".join(
            f"{name} {'-'.join(f'{x:.3g}' for x in value) if isinstance(value, tuple) else value}"
            for name, value in active.items()
        )
