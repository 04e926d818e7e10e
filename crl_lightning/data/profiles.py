"""Embedded colour profiles, such as Display P3, Adobe RGB or a printer's CMYK."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SAME_LEVELS = 2  # the many versions of the sRGB profile differ by about this much


@lru_cache(maxsize=64)
def srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """What turns an image in `mode` into sRGB, unless it is that already.

    A profile that is damaged, or is for other channels, is ignored, as it is by viewers.
    """
    if not profile or mode not in ("RGB", "CMYK"):
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except (ImageCms.PyCMSError, TypeError):
        return None
    if mode == "RGB":
        colors = (np.indices((6, 6, 6)).reshape(3, 1, -1).transpose(1, 2, 0) * 51).astype(np.uint8)
        shown = np.asarray(transform.apply(Image.fromarray(colors)), int)
        if np.abs(shown - colors).max() <= _SAME_LEVELS:
            return None
    return transform
