"""Decoding image files to the RGB picture that a viewer shows."""

import io
import math
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from crl_lightning._compat import set_image_size
from crl_lightning.data.decoding.levels import (
    EIGHT_BITS,
    SIXTEEN_BITS,
    UNDECIDED,
    Levels,
    Span,
    to_rgb,
    value_span,
)
from crl_lightning.data.decoding.profiles import srgb_conversion
from crl_lightning.errors import brief

VERSION = f"2/{Image.__version__}"  # caches are keyed by it, so raise it if any pixel changes
MAX_PIXELS = 178_956_970  # Pillow's own limit, which a user's script may have lifted
Size = tuple[int, int]  # height and width

_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_UPRIGHT |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}
_QUARTER_TURNS = (5, 6, 7, 8)
# A JPEG's frame, its two kinds of table, restarts, comments, and JFIF's and editors' own headers.
_PLAIN_SEGMENTS = {bytes([0xFF, kind]) for kind in b"\xc0\xc2\xc4\xdb\xdd\xfe\xe0\xec\xed\xee"}
_WHOLE_PROFILE, _START_OF_PIXELS = b"ICC_PROFILE\0\1\1", b"\xff\xda"
_TIFF_RGB, _TIFF_FLOAT, TiffTag = 2, 3, ExifTags.Base
_PNG_DEPTH, _PNG_HEADER_BYTES = 24, 2**12


class _Header(NamedTuple):
    size: Size
    profile: bytes | None


class Deep(NamedTuple):
    """An image's values as they are stored, and the `white` that its file declares, if any."""

    values: np.ndarray
    white: int | None = None


def measure(content: bytes) -> Size:
    """Return the upright height and width, from the header alone."""
    if header := _plain_jpeg(content):
        return header.size
    with open_image(io.BytesIO(content)) as stored:
        # Looking for a PNG's EXIF data decodes it, unless that is found before the pixels.
        late = stored.format != "PNG" or b"eXIf" in content
        turned = (late or {"exif", "xmp"} & stored.info.keys()) and _orientation(stored)
        return stored.size if turned in _QUARTER_TURNS else (stored.height, stored.width)


def decode(
    content: bytes,
    at_least: Size | None = None,
    profile: bool = True,
    levels: Levels | None = UNDECIDED,
) -> np.ndarray:
    """Return the upright picture in sRGB, as uint8 [H, W, 3].

    With `at_least`, a JPEG may be decoded at a half, a quarter or an eighth of its size, with no
    side below that. Without `profile`, colours keep their stored values.
    """
    if header := _plain_jpeg(content):
        with suppress(ValueError):  # Pillow forgives some flaws, and names the others
            return _decode_jpeg(content, header, at_least, profile)
    with open_image(io.BytesIO(content)) as stored:
        if stored.format in ("JPEG", "MPO"):
            orientation = _orientation(stored)
            if orientation not in _UPRIGHT and stored.mode != "CMYK":
                header = _Header((stored.height, stored.width), stored.info.get("icc_profile"))
                with suppress(ValueError):
                    return _decode_jpeg(content, header, at_least, profile)
            if at_least:
                stored.draft(None, at_least if orientation in _QUARTER_TURNS else at_least[::-1])
        # Pillow's upper 8 bits serve for the full range, and it applies the colour profile.
        if (
            levels
            and levels.spans[:1] not in ([], [SIXTEEN_BITS])
            and _is_deep_color(stored, content)
        ):
            return _deep_color(stored, content, levels.spans[0], _has_alpha(stored, levels))
        return as_shown(stored, profile, levels)


def is_plain(content: bytes, pixels: np.ndarray, at_least: Size) -> bool:
    """Return whether decoding with a profile and `at_least` would give the same picture."""
    height, width = pixels.shape[:2]
    reducible = content.startswith(b"\xff\xd8") and min(height, width) >= 2 * min(at_least)
    padded = reducible and (height % 8 or width % 8)  # reducing it rounds its sides up
    # Every profile holds the first mark, but a PNG compresses it.
    return not (padded or b"acsp" in content or b"iCCP" in content)


def deep_values(content: bytes) -> Deep | None:
    """Return the values of a file that has more than 8 bits, or a band that is not alpha."""
    with open_image(io.BytesIO(content)) as stored:
        tags = getattr(stored, "tag_v2", {})
        white = max(np.ravel(tags.get(TiffTag.MaxSampleValue, 0))) or None
        if stored.format == "PNG" and (place := content.find(b"sBIT", 0, _PNG_HEADER_BYTES)) > 0:
            white = 2 ** content[place + 4] - 1
        if isinstance(stored, _FloatTiff) or _is_deep_color(stored, content):
            values = _by_opencv(content)
            return Deep(values[..., :3] if _has_alpha(stored, UNDECIDED) else values, white)
        if stored.mode.startswith(("I", "F")):
            return Deep(np.asarray(stored), white)
        bands = tags.get(TiffTag.SamplesPerPixel, 1)
        if stored.mode != "CMYK" and bands in (2, 4) and not _has_alpha(stored, UNDECIDED):
            return Deep(np.zeros((1, 1, bands), np.uint8))  # only their number matters
    return None


def _is_deep_color(image: Image.Image, content: bytes) -> bool:
    """Return whether the image has 16-bit colour, of which Pillow keeps only the upper 8."""
    if image.mode not in ("RGB", "RGBA", "RGBX"):
        return False
    if image.format == "PNG":
        return content[_PNG_DEPTH] == 16
    return 16 in getattr(image, "tag_v2", {}).get(TiffTag.BitsPerSample, ())


def _deep_color(image: Image.Image, content: bytes, span: Span, alpha: bool) -> np.ndarray:
    values, (low, high) = _by_opencv(content).astype(np.float32), span
    if alpha:  # which uses all 16 bits, whatever the colours do
        values[..., 3:] = low + values[..., 3:] / SIXTEEN_BITS[1] * (high - low)
    pixels, orientation = Image.fromarray(to_rgb(values, span, alpha)), _orientation(image)
    return np.array(pixels.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else pixels)


def _has_alpha(image: Image.Image, levels: Levels | None) -> bool:
    """Return whether a second or fourth band is transparency. In a TIFF it is often infrared."""
    if image.format != "TIFF" or levels is None:
        return True
    extra = np.ravel(getattr(image, "tag_v2", {}).get(TiffTag.ExtraSamples, 0))
    return levels.tiff_alpha and bool(extra[0])


def _by_opencv(content: bytes) -> np.ndarray:
    import cv2  # slow to import, and needed only here

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("an image of more than 8 bits that cannot be decoded")
    return values[..., [2, 1, 0, 3][: values.shape[2]]]


def open_image(file: IO[bytes]) -> Image.Image:
    """Read the header, and refuse what must not be decoded."""
    try:
        image: Image.Image = Image.open(file)
    except UnidentifiedImageError:
        image = _FloatTiff(file)
    if image.format == "EPS":  # Pillow would hand it to Ghostscript, to be run
        raise ValueError("PostScript, not an image")
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def as_shown(
    image: Image.Image, profile: bool = True, levels: Levels | None = UNDECIDED
) -> np.ndarray:
    """Convert an image in any mode to upright uint8 [H, W, 3], with transparency over white."""
    alpha = _has_alpha(image, levels)
    if isinstance(image, _FloatTiff):
        values = image.values()
        return to_rgb(values, (levels and levels.span_of(values)) or value_span(values), alpha)
    orientation, form, info = _orientation(image), image.format, image.info
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode.startswith(("I", "F")):  # `convert` would clip these
        values = np.asarray(image)
        sixteen = image.mode.startswith("I;16") or (image.mode == "I" and form == "PPM")
        span = levels and levels.span_of(values)
        pixels = to_rgb(values, span or (SIXTEEN_BITS if sixteen else value_span(values)))
        if "transparency" in info:
            pixels[values == info["transparency"]] = 255
        return pixels
    if image.mode in ("LA", "RGBA") and not alpha:
        image = Image.fromarray(to_rgb(np.asarray(image), EIGHT_BITS))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (convert := srgb_conversion(info.get("icc_profile"), image.mode)):
        return convert(np.asarray(image))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def explain(error: Exception) -> str:
    """Return why an image is unreadable, in a few words."""
    if isinstance(error, MemoryError):  # the machine's fault, so it must not change the data
        raise error
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {MAX_PIXELS / 1e6:.0f} million pixels"
    return brief(error)


def _orientation(image: Image.Image) -> object:
    if image.format == "TIFF":  # Pillow's reader turns these itself
        return None
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError:  # a viewer shows a picture whose EXIF data is damaged
        return None


def _plain_jpeg(content: bytes) -> _Header | None:
    """Read the header of a JPEG with no EXIF data. Pillow takes ten times as long."""
    if not content.startswith(b"\xff\xd8"):
        return None
    place, profile = 2, None
    while (marker := content[place : place + 2]) != _START_OF_PIXELS:
        start, place = place + 4, place + 2 + int.from_bytes(content[place + 2 : place + 4])
        if marker == b"\xff\xe2" and content.startswith(_WHOLE_PROFILE, start):
            profile = content[start + len(_WHOLE_PROFILE) : place]
        elif marker not in _PLAIN_SEGMENTS:
            return None
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(content)
    except ValueError, KeyError:
        return None
    plain = colors in ("YCbCr", "Gray") and height * width <= MAX_PIXELS
    return _Header((height, width), profile) if plain else None


def _decode_jpeg(
    content: bytes, header: _Header, at_least: Size | None, profile: bool
) -> np.ndarray:
    """Decode a JPEG to the same pixels as Pillow does, without its two copies of them."""
    height, width = header.size
    room = min(height // at_least[0], width // at_least[1]) if at_least else 1
    factor = next((factor for factor in (8, 4, 2) if factor <= room), 1)
    least = {"min_height": math.ceil(height / factor), "min_width": math.ceil(width / factor)}
    pixels = simplejpeg.decode_jpeg(content, **least if factor > 1 else {})
    convert = profile and srgb_conversion(header.profile, "RGB")
    return convert(pixels) if convert else pixels


class _FloatTiff(Image.Image):
    """An RGB TIFF of floats, for which Pillow has no mode. OpenCV decodes it."""

    format = "TIFF"

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        file.seek(0)
        self._file, header = file, file.read(8)
        if header[:4] not in (b"II*\0", b"MM\0*"):
            raise ValueError("not an image" if header else "empty")
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(tags.next)
        tags.load(file)
        self.tag_v2 = tags
        named = tags.named()
        if (
            named.get("PhotometricInterpretation") != _TIFF_RGB
            or set(named.get("SampleFormat", ())) != {_TIFF_FLOAT}
            or named.get("PlanarConfiguration", 1) != 1
            or named.get("Orientation", 1) != 1
        ):
            raise ValueError("a TIFF that is damaged, or has unsupported channels")
        set_image_size(self, named["ImageWidth"], named["ImageLength"])

    def values(self) -> np.ndarray:
        self._file.seek(0)
        return _by_opencv(self._file.read())
