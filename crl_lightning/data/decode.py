"""Image files to the RGB picture that a viewer shows."""

from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap height and width


def decode(
    file: bytes | IO[bytes], at_least: int | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    """The upright 8-bit RGB image, and its full height and width.

    With `at_least`, a JPEG may be decoded at a fraction of its size, with no side below that.
    """
    with Image.open(file) as stored:
        width, height = stored.size
        # Pillow's TIFF reader already reports the upright size.
        if (
            stored.format != "TIFF"
            and stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        ):
            width, height = height, width
        if at_least:
            stored.draft(None, (at_least, at_least))
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image if image.mode == "RGB" else image.convert("RGB")), (height, width)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or 0-1 float grey, which `convert` would clip; stretch any other range."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64))
    low, high = 0.0, 1.0 if image.mode == "F" else 65535.0
    if values.min() < low or values.max() > high:
        low, high = values.min(), values.max()
    return Image.fromarray(np.round((values - low) * (255 / (high - low or 1))).astype(np.uint8))
