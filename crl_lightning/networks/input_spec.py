"""What an encoder takes as its input: images or text."""

from dataclasses import dataclass
from typing import ClassVar

from crl_lightning.networks.text.spec import TextSpec

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ImageSpec:
    """Square RGB images with pixels in [0, 1], which the encoder normalises itself.

    Args:
        size: The side, in pixels.
        mean: Subtracted from each channel.
        std: Then divides each channel.
    """

    size: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    channels: ClassVar[int] = 3

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one image."""
        return self.channels, self.size, self.size

    @property
    def pixels(self) -> int:
        """The number of pixels in one image."""
        return self.size**2

    @property
    def normalizes(self) -> bool:
        """Whether normalisation changes the pixels."""
        return any(self.mean) or any(value != 1 for value in self.std)

    def __str__(self) -> str:
        return f"{self.size} px"


InputSpec = ImageSpec | TextSpec
