"""Settings of the views."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from crl_lightning.errors import require

SMALL_IMAGE_SIZE = 64
Preset = Literal["natural", "overhead", "microscope", "grey"]

_NATURAL: dict[str, Any] = {
    "crop_scale": (0.08, 1.0),
    "flip": 0.5,
    "quarter_turns": False,
    "jitter": 0.8,
    "jitter_strength": 1.0,
    "grayscale": 0.2,
    "blur": 0.5,
    "gamma": (1.0, 1.0),
    "noise": 0.0,
}
_SMALL: dict[str, Any] = {"crop_scale": (0.3, 1.0), "jitter_strength": 0.5, "blur": 0.0}
# Seen from above there is no upright, and colour, texture and scale carry the meaning.
_FROM_ABOVE = {**_SMALL, "quarter_turns": True, "jitter_strength": 0.25, "grayscale": 0.0}
_PRESETS: dict[str, dict[str, Any]] = {
    "natural": {},
    "overhead": _FROM_ABOVE,
    "microscope": _FROM_ABOVE,
    # With no colour to distort, the histogram is what would give a view's twin away.
    "grey": {"grayscale": 0.0, "gamma": (0.5, 2.0), "noise": 0.03},
}


@dataclass
class ViewsConfig:
    """Random views. Settings left at null come from the preset and the image size.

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
        preset: The kind of images: natural photos, overhead or microscope images, or grey ones.
        quarter_turns: Whether to rotate by a random multiple of 90 degrees.
        source_size: Larger images are first shrunk to the area of a square of this side; by
            default, to the least at which the smallest crop has as many pixels as a view.
        size: The side of the training views, if less than the image size at which the encoder is
            scored and used. Small crops lose little by it, and train faster.
    """

    enabled: bool = True
    crop_scale: tuple[float, float] | None = None
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float | None = None
    rotation: float = 0.0
    shift: float = 0.0
    zoom: tuple[float, float] = (1.0, 1.0)
    jitter: float | None = None
    jitter_strength: float | None = None
    grayscale: float | None = None
    blur: float | None = None
    gamma: tuple[float, float] | None = None
    noise: float | None = None
    albumentations: Any = None
    preset: Preset = "natural"
    quarter_turns: bool | None = None
    source_size: int | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        require(
            self.preset in _PRESETS, f"views.preset is {self.preset}; use {', '.join(_PRESETS)}."
        )
        for name in ("source_size", "size"):
            value = getattr(self, name)
            require(value is None or value >= 4, f"views.{name} is {value}; use 4 or more.")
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

    def for_size(self, image_size: int | None) -> ViewsConfig:
        """Fill in the unset settings: SimCLR's for large images, milder ones for small images.

        Inputs without a size, such as text, get no augmentation.
        """
        if image_size is None:
            return ViewsConfig(enabled=False)
        small = _SMALL if image_size <= SMALL_IMAGE_SIZE else {}
        return self.filled(_NATURAL | small | _PRESETS[self.preset])

    def side(self, image_size: int) -> int:
        """Return the side of a training view, for an encoder of this `image_size`."""
        require(
            (self.size or 0) <= image_size,
            f"views.size is {self.size}, above the image size. Use {image_size} or less.",
        )
        return self.size or image_size

    def check_for(self, image_size: int | None) -> None:
        """Refuse settings that would have no effect, on inputs without a size."""
        asked = replace(self, enabled=True) != ViewsConfig()
        require(image_size is not None or not asked, "Views are for images. Leave --views out.")

    def filled(self, defaults: Mapping[str, Any]) -> ViewsConfig:
        """Return the config with `defaults` for the settings left at None."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def describe(self) -> str:
        """Return the settings that have an effect, in a line."""
        if not self.enabled or self.albumentations is not None:
            return "your albumentations pipeline" if self.enabled else "none"
        active = {k: v for k, v in vars(self).items() if v and v != (1, 1) and k != "enabled"}
        del active["preset"]
        if not self.jitter:
            active.pop("jitter_strength", None)
        return ", ".join(
            f"{name} {'-'.join(f'{x:.3g}' for x in value) if isinstance(value, tuple) else value}"
            for name, value in active.items()
        )
